"""One training step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from expbench.config.schema import Job
from expbench.engine.precision import autocast
from expbench.models.batches import Batch
from expbench.models.workload import Workload, call
from expbench.parallel.apply import ParallelModel

# Called with a phase's name around that phase: a stopwatch, or the profiler's ranges.
Phase = Callable[[str], AbstractContextManager[object]]


@dataclass
class TrainStep:
    job: Job
    workload: Workload
    model: ParallelModel
    parameters: list[nn.Parameter]
    microbatches: list[Batch]
    optimizer: torch.optim.Optimizer | None
    scaler: torch.amp.GradScaler

    def __call__(self, phase: Phase = nullcontext) -> list[Tensor]:
        """Trains on this rank's batch, and returns the loss of each microbatch."""
        mode, count = self.job.train.mode, len(self.microbatches)
        if self.job.compiler.uses_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        if mode != "forward":
            with phase("zero_grad"):
                self.zero_grad()

        losses = []
        for number, batch in enumerate(self.microbatches, start=1):
            with self.model.accumulating() if number < count else nullcontext():
                with phase("forward"), autocast(self.job):
                    loss = self._loss(batch)
                if mode != "forward":
                    with phase("backward"):
                        self.scaler.scale(loss / count if count > 1 else loss).backward()
            loss = loss.detach()  # lets go of the graph before the next forward
            losses.append(loss)

        if mode == "full":
            with phase("optimizer"):
                self._update()
        return losses

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _loss(self, batch: Batch) -> Tensor:
        return self.workload.loss_of(call(self.model.module, batch.inputs), batch.targets)

    def _update(self) -> None:
        if self.job.train.clip_norm:
            if self.optimizer:
                self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, self.job.train.clip_norm)
        if self.optimizer:
            self.scaler.step(self.optimizer)
            self.scaler.update()
