"""Running a rank's stages under one of torch's schedules."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import pipelining

from expbench.config.schema import ONE_STAGE_SCHEDULES, Job
from expbench.models.batches import Batch
from expbench.models.nested import tensors_in
from expbench.parallel.mesh import Mesh
from expbench.parallel.model import Context, Phase
from expbench.parallel.parameters import whole
from expbench.parallel.pipeline.balance import Action, bubble
from expbench.parallel.pipeline.ties import Ties
from expbench.parallel.pipeline.trace import Trace
from expbench.results.schema import PipelinePlan

_SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved_1f1b": pipelining.ScheduleInterleaved1F1B,
    "looped_bfs": pipelining.ScheduleLoopedBFS,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
    "zero_bubble_v": pipelining.ScheduleZBVZeroBubble,
}


class Stage(nn.Module):
    """Every rank of a pipeline holds the batch, so only what the model computes is sent."""

    def __init__(self, graph: nn.Module, is_first: bool, autocast: Context) -> None:
        super().__init__()
        self.graph = graph
        self.is_first = is_first
        self.autocast = autocast
        self.batch: list[Tensor] = []

    def forward(self, *received: Tensor) -> Any:
        with self.autocast():
            output = self.graph(*(() if self.is_first else received), *self.batch)
        return whole(output) if isinstance(output, Tensor) else output  # the loss may be a DTensor


def ranks_of_stages(job: Job) -> list[int]:
    ranks = list(range(job.pipeline_ranks))
    if job.parallelism.schedule == "zero_bubble_v":
        return ranks + ranks[::-1]
    return ranks * (job.stages // len(ranks))


def own_stages(
    trace: Trace, starts: Sequence[int], job: Job, mesh: Mesh, autocast: Context
) -> dict[int, Stage]:
    assert mesh.pipeline is not None
    bounds, stages = [*starts, len(trace.pieces)], dict[int, Stage]()
    for index, rank in enumerate(ranks_of_stages(job)):
        if rank == mesh.pipeline.get_local_rank():
            # Each stage is the root of an FSDP of its own, and two cannot hold one module.
            taken = [module for stage in stages.values() for module in stage.modules()]
            copied = taken if job.parallelism.shards_parameters else []
            graph = trace.stage(bounds[index], bounds[index + 1], copied)
            stages[index] = Stage(graph, index == 0, autocast)
    return stages


class Pipeline:
    def __init__(
        self,
        stages: Mapping[int, Stage],
        parameters: Sequence[Mapping[str, str]],
        batches: Sequence[Batch],
        plan: PipelinePlan,
        job: Job,
        mesh: Mesh,
    ) -> None:
        assert mesh.pipeline is not None
        self.group = mesh.pipeline.get_group()
        graphs = {index: stage.graph for index, stage in stages.items()}
        self.ties = Ties(graphs, parameters, ranks_of_stages(job), mesh)
        self._stages = [
            _TimedStage(stage, index, job.stages, mesh.device, group=self.group)
            for index, stage in stages.items()
        ]
        for stage in self._stages:
            stage.feed([tensors_in(batch) for batch in batches])
        self._numbers = torch.arange(len(batches), device=mesh.device)
        self._scale: Callable[[Tensor], Tensor] = torch.clone

        name = job.parallelism.schedule
        self._schedule = _SCHEDULES[name](
            self._stages[0] if name in ONE_STAGE_SCHEDULES else self._stages,
            len(batches),
            loss_fn=lambda loss, _: self._scale(loss / len(batches)),
            scale_grads=False,
        )
        order = actions_by_rank(self._schedule)
        waiting = bubble(order, plan.forward_ms, plan.backward_ms, plan.transfer_ms)
        self.plan = replace(plan, predicted_bubble=waiting)

    def backpropagate(self, phase: Phase, scale: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Forward and backward for every microbatch. Only the last stage has losses to return."""
        self._scale, losses = scale, list[Tensor]()
        for stage in self._stages:
            stage.phase, stage.losses = phase, losses
        # A schedule wants an input and a target to cut up, though the stages need neither.
        inputs = [self._numbers] if self._stages[0].is_first else []
        self._schedule.step(*inputs, target=self._numbers, return_outputs=False)
        with phase("waiting"):
            self.ties.sum_gradients()
        return losses

    def buffers(self) -> list[Any]:
        """Where activations and gradients are received: a set for each microbatch."""
        tables = [t for stage in self._stages for t in (stage.args_recv_info, stage.grad_recv_info)]
        slots = [slot for table in tables for row in table.values() for slot in row]
        return [getattr(slot, "buffer", None) for slot in slots]


def actions_by_rank(schedule: Any) -> dict[int, list[Action]]:
    """Microbatches are numbered afresh: torch's account of 1F1B skips one on the last rank."""
    taken = Counter[tuple[int, str]]()
    order: dict[int, list[Action]] = {rank: [] for rank in schedule.pipeline_order}
    for rank, actions in schedule.pipeline_order.items():
        for action in filter(None, actions):
            stage, kind = action.stage_index, action.computation_type.value
            if kind in ("F", "B", "I", "W"):
                order[rank].append(Action(stage, kind, taken[stage, kind]))
                taken[stage, kind] += 1
    return order


class _TimedStage(pipelining.PipelineStage):
    """Tells its work from its waiting, and gives its module each microbatch in turn."""

    submod: Any
    phase: Phase = nullcontext
    losses: list[Tensor]

    def feed(self, batches: list[list[Tensor]]) -> None:
        self._batches = batches
        self.submod.batch = batches[0]  # for the trial run in which torch learns the shapes

    def forward_one_chunk(self, chunk: int, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        self.submod.batch = self._batches[chunk]
        with self._working("forward"):
            output = super().forward_one_chunk(chunk, *args, **kwargs)
        if self.is_last:
            self.losses.append(output.detach())
        return output

    def backward_one_chunk(self, *args: Any, **kwargs: Any) -> None:
        with self._working("backward"):
            super().backward_one_chunk(*args, **kwargs)

    def backward_weight_one_chunk(self, *args: Any, **kwargs: Any) -> None:
        with self._working("backward"):
            super().backward_weight_one_chunk(*args, **kwargs)

    def perform_reduce_grad(self, *args: Any, **kwargs: Any) -> None:
        with self._working("backward"):
            super().perform_reduce_grad(*args, **kwargs)

    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """At the foot of a V, torch 2.11 has a rank greet itself, which gloo cannot do."""
        greetings = super()._get_init_p2p_neighbors_ops()
        return [op for op in greetings if op.group_peer != self.group_rank]

    @contextmanager
    def _working(self, name: str) -> Iterator[None]:
        with self.phase("waiting"):
            pass  # a phase is charged the time since the one before it ended
        with self.phase(name):
            yield
