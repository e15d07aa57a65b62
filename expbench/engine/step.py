"""One training step."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor.parallel import loss_parallel

from expbench.config.schema import Job
from expbench.engine.precision import autocast
from expbench.models.batches import Batch
from expbench.models.workload import Workload, call
from expbench.parallel.gradients import clip_gradients, sum_partial_gradients
from expbench.parallel.model import ParallelModel, Phase
from expbench.parallel.parameters import whole


@dataclass
class TrainStep:
    job: Job
    workload: Workload
    model: ParallelModel
    parameters: list[nn.Parameter]
    microbatches: list[Batch]
    optimizer: torch.optim.Optimizer | None
    scaler: torch.amp.GradScaler
    input_copy: Tensor | None  # for train.allreduce_input

    def __call__(self, phase: Phase = nullcontext) -> list[Tensor]:
        """Trains on this rank's batch, and returns the loss of each microbatch."""
        losses = self.backpropagate(phase)
        if self.job.train.mode == "full":
            with phase("optimizer"):
                self.update()
        return losses

    def backpropagate(self, phase: Phase = nullcontext) -> list[Tensor]:
        if self.job.compiler.uses_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        if self.job.train.mode != "forward":
            with phase("zero_grad"):
                self.zero_grad()
        if self.input_copy is not None:
            with phase("forward"):
                dist.all_reduce(self.input_copy, dist.ReduceOp.MAX)  # a sum would grow without end

        splits_tensors, pipeline = self.job.tensor_ranks > 1, self.model.pipeline
        with (
            loss_parallel()
            if splits_tensors and self.job.parallelism.loss_parallel
            else nullcontext()
        ):
            losses = (
                pipeline.backpropagate(phase, self.scaler.scale)
                if pipeline
                else self._accumulate(phase)
            )
        if splits_tensors and self.job.train.mode != "forward":
            with phase("backward"):
                sum_partial_gradients(self.parameters)
        return losses

    def update(self) -> None:
        if self.job.train.clip_norm:
            if self.optimizer:
                self.scaler.unscale_(self.optimizer)
            clip_gradients(self.model, self.parameters, self.job.train.clip_norm)
        if self.optimizer:
            self.scaler.step(self.optimizer)
            self.scaler.update()

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _accumulate(self, phase: Phase) -> list[Tensor]:
        losses, count = [], len(self.microbatches)
        for number, batch in enumerate(self.microbatches, start=1):
            with self.model.accumulating() if number < count else nullcontext():
                with phase("forward"), autocast(self.job):
                    loss = self._loss(batch)
                if self.job.train.mode != "forward":
                    with phase("backward"):
                        self.scaler.scale(loss / count if count > 1 else loss).backward()
            loss = loss.detach()  # lets go of the graph before the next forward
            losses.append(loss)
        return losses

    def _loss(self, batch: Batch) -> Tensor:
        return whole(self.workload.loss_of(call(self.model.module, batch.inputs), batch.targets))
