"""From a plain workload to the model that the step calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from expbench.config.schema import Job
from expbench.models.batches import Batch
from expbench.models.workload import Workload
from expbench.parallel.ddp import apply_ddp
from expbench.parallel.fsdp import apply_fsdp, give_scalars_a_dimension, shard_as_dtensors
from expbench.parallel.fsdp1 import apply_fsdp1
from expbench.parallel.materialize import materialize, materialize_parts
from expbench.parallel.mesh import Mesh
from expbench.parallel.model import Context, ParallelModel
from expbench.parallel.parameters import first_names
from expbench.parallel.pipeline.plan import cut_model
from expbench.parallel.pipeline.stages import Pipeline, own_stages
from expbench.parallel.simple_fsdp import apply_simple_fsdp
from expbench.parallel.tensor import apply_tensor_parallel
from expbench.results.schema import PipelinePlan


@dataclass(frozen=True)
class Parallelizer:
    """In order: tensor parallelism, stages, checkpointing, compiling, data parallelism."""

    workload: Workload
    blocks: list[str]
    job: Job
    mesh: Mesh
    compile: Callable[[nn.Module, Sequence[nn.Module]], None]  # a model, given its blocks

    def whole_model(self) -> ParallelModel:
        model, options = self.workload.module, self.job.parallelism
        self._reshape_scalars()
        self._split_tensors()
        blocks = self._prepare(model)
        if options.data in ("fsdp1", "simple_fsdp"):
            shard_as_dtensors(model, self.mesh)
        materialize(self.workload, self.mesh.device, self.job.train.seed)
        if options.uses_ddp:
            return apply_ddp(model, options, self.mesh)
        if options.data == "fsdp1":
            return apply_fsdp1(model, blocks, options, self.mesh)
        if options.data == "simple_fsdp":
            apply_simple_fsdp(model, self.job)
        return ParallelModel(model, [model])

    def pipeline(
        self, batches: list[Batch], autocast: Context, earlier: PipelinePlan | None
    ) -> ParallelModel:
        """`earlier` is the first launch's plan: every launch of a job cuts in the same places."""
        workload, job, mesh = self.workload, self.job, self.mesh
        self._reshape_scalars()
        with autocast():
            trace, starts, plan = cut_model(workload, self.blocks, batches[0], job, mesh, earlier)
        self._split_tensors()
        tied = first_names(workload.module)
        stages = own_stages(trace, starts, job, mesh, autocast)
        for stage in stages.values():
            self._prepare(stage.graph, stage)
        parts: list[nn.Module] = [stage.graph for stage in stages.values()]
        materialize_parts(workload, parts, tied, mesh.device, job.train.seed)

        pipeline = Pipeline(stages, trace.parameters_by_stage(starts), batches, plan, job, mesh)
        module = nn.ModuleList(stages.values())
        _release_all_but(workload.module, module)
        return ParallelModel(module, parts, hidden_state=pipeline.buffers, pipeline=pipeline)

    def _reshape_scalars(self) -> None:
        if self.job.parallelism.shards_parameters:
            give_scalars_a_dimension(self.workload.module)

    def _split_tensors(self) -> None:
        if self.mesh.tensor is not None:
            apply_tensor_parallel(self.workload, self.blocks, self.job, self.mesh.tensor)

    def _prepare(self, part: nn.Module, root: nn.Module | None = None) -> list[nn.Module]:
        """Checkpoints, compiles and (with FSDP2) shards a model or stage; returns its blocks."""
        inside, every = dict(part.named_modules()), int(self.job.parallelism.checkpointing)
        blocks = [inside[name] for name in self.blocks if name in inside]
        for name in self.blocks[::every] if every else ():
            if (block := inside.get(name)) is not None:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        self.compile(part, blocks)
        if self.job.parallelism.data == "fsdp":
            apply_fsdp(root or part, blocks, self.job, self.mesh)
        return blocks


def _release_all_but(model: nn.Module, kept: nn.Module) -> None:
    """Frees the other stages of a model that was not built on meta."""
    for parameter in set(model.parameters()) - set(kept.parameters()):
        if type(parameter) is nn.Parameter and not parameter.is_meta:
            parameter.data = parameter.new_empty(0)
