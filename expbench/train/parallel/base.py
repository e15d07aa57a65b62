"""The interface of a data-parallel strategy. config.strategies lists the implementations."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn
from torch.optim import Optimizer

from expbench.config.schema import Job
from expbench.train.parallel.buckets import GroupOf
from expbench.train.parallel.mesh import Mesh
from expbench.train.parallel.model import ParallelModel
from expbench.train.parallel.parameters import split_groups_by_mesh
from expbench.train.plan import Plan


@dataclass(frozen=True)
class DataParallel:
    """The base class applies no data parallelism. Its methods are called in the order below."""

    job: Job
    mesh: Mesh
    plan: Plan

    def shard(self, root: nn.Module, blocks: Sequence[nn.Module]) -> None:
        """Called on the model, or on each pipeline stage, before meta weights are allocated."""

    def wrap(self, model: nn.Module, blocks: Sequence[nn.Module]) -> ParallelModel:
        """Called once the weights are on the device."""
        return ParallelModel(model, [model])

    def wrap_stages(self, stages: nn.Module, parts: list[nn.Module]) -> ParallelModel:
        """In place of `wrap`, for this rank's stages of a pipeline."""
        return ParallelModel(stages, parts)

    def shard_parts(
        self, root: nn.Module, blocks: Sequence[nn.Module], parts: Sequence[nn.Module]
    ) -> None:
        """In place of `shard`, for a Workload.step, which may call `parts` without the root."""
        self.shard(root, blocks)

    def wrap_parts(self, model: nn.Module, parts: Sequence[nn.Module]) -> ParallelModel:
        """In place of `wrap`, for a Workload.step, which is given the model itself."""
        return self.wrap(model, ())

    def gathering_modules(self, model: nn.Module) -> list[nn.Module]:
        """The modules whose forward runs a collective, so that every rank must call them."""
        return []

    def optimizer_shards(self) -> GroupOf | None:
        """The ranks among which each parameter's optimizer state is divided, if it is."""
        return None

    def wrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        split_groups_by_mesh(optimizer)
        return optimizer
