"""Applying a job's parallelism to a workload."""

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace

from torch import nn

from expbench.compat.compiler import separate_compilation
from expbench.config.schema import Job
from expbench.config.strategies import STRATEGIES
from expbench.models.batches import Batch
from expbench.models.blocks import part_names
from expbench.models.memory_format import to_channels_last
from expbench.models.workload import Workload
from expbench.results.facts import PipelinePlan
from expbench.train.parallel.attention import on_local_heads, replacing_attention
from expbench.train.parallel.base import DataParallel
from expbench.train.parallel.call_order import CallOrder
from expbench.train.parallel.checkpointing import apply_checkpointing
from expbench.train.parallel.context.attention import attention_across
from expbench.train.parallel.contexts import Context
from expbench.train.parallel.dtypes import mixed_dtypes
from expbench.train.parallel.expert import apply_expert_parallel, complete_token_means
from expbench.train.parallel.float8 import convert_to_float8
from expbench.train.parallel.fsdp import give_scalars_a_dimension
from expbench.train.parallel.materialize import materialize, materialize_parts
from expbench.train.parallel.mesh import Mesh
from expbench.train.parallel.model import ParallelModel
from expbench.train.parallel.parameters import first_names, holders_of_parameters
from expbench.train.parallel.pipeline.plan import cut_model
from expbench.train.parallel.pipeline.segment_costs import SegmentCosts, measure_costs
from expbench.train.parallel.pipeline.stages import Pipeline, own_stages
from expbench.train.parallel.pipeline.trace import trace_model
from expbench.train.parallel.tensor import apply_tensor_parallel
from expbench.train.plan import plan_of, with_unused_keys_reset

# Imported now rather than on use, so that forked ranks inherit them from their runner.
_IMPLEMENTATIONS: dict[str, type[DataParallel]] = {
    name: pkgutil.resolve_name(strategy.implementation) for name, strategy in STRATEGIES.items()
}


def data_parallel_strategy(job: Job, mesh: Mesh) -> DataParallel:
    name = job.parallelism.data
    if name == "none" and job.has_master_copy:  # DDP's buckets hold the fp32 gradients
        name = "ddp"
    return _IMPLEMENTATIONS[name](with_unused_keys_reset(job), mesh, plan_of(job))


@dataclass(frozen=True)
class Parallelizer:
    """Applies, in order: float8, tp, ep, cp, pipelining, checkpointing, compilation, sharding.

    Data-parallel wrappers such as DDP come last.
    """

    workload: Workload
    blocks: list[str]
    job: Job
    mesh: Mesh
    strategy: DataParallel
    compile: Callable[..., None]  # takes a model, its blocks and, for a Workload.step, its parts

    def whole_model(self) -> ParallelModel:
        workload, job, strategy = self.workload, self.job, self.strategy
        model = workload.module
        if job.parallelism.shards_parameters:
            give_scalars_a_dimension(model)
        split_layers(workload, self.blocks, job, self.mesh)

        parts = list(map(model.get_submodule, part_names(model))) if workload.step else []
        blocks = self._checkpoint_and_compile(model, parts)
        if workload.step:
            strategy.shard_parts(model, blocks, parts)
        else:
            strategy.shard(model, blocks)
        materialize(workload, self.mesh.device, job.train.seed, job.parallelism.offloads)
        if job.train.channels_last:
            to_channels_last(model)

        if workload.step:
            return self._with_call_order(strategy.wrap_parts(model, parts))
        return self._with_call_order(strategy.wrap(model, blocks))

    def pipeline(
        self, example: Batch, autocast: Context, earlier: PipelinePlan | None
    ) -> ParallelModel:
        """Builds this rank's pipeline stages.

        `earlier` is the first launch's plan, so that every launch of a job splits at the same
        points.
        """
        workload, job, mesh = self.workload, self.job, self.mesh
        if job.parallelism.shards_parameters:
            give_scalars_a_dimension(workload.module)
        dtype = mixed_dtypes(job.parallelism)[0]
        with autocast():
            trace = trace_model(workload, self.blocks, example, mesh.device, dtype)
        split_layers(workload, self.blocks, job, mesh)

        def costs() -> SegmentCosts:
            with autocast(), parallel_attention(workload, job, mesh)(), _trial_compilation(job):
                return measure_costs(trace, example, job, mesh, self._checkpoint_and_compile)

        starts, cuts = cut_model(trace.segments, self.blocks, job, costs, earlier)
        tied = first_names(workload.module)
        stages = own_stages(trace, starts, job, mesh, autocast)
        for stage in stages.values():
            self.strategy.shard(stage, self._checkpoint_and_compile(stage.graph))
        parts: list[nn.Module] = [stage.graph for stage in stages.values()]
        materialize_parts(
            workload, parts, tied, mesh.device, job.train.seed, job.parallelism.offloads
        )

        pipeline = Pipeline(stages, trace.parameters_by_stage(starts), cuts, job, mesh)
        module = nn.ModuleList(stages.values())
        _free_other_stages(workload.module, module)
        model = self.strategy.wrap_stages(module, parts)
        return replace(model, hidden_state=pipeline.buffers, pipeline=pipeline)

    def _checkpoint_and_compile(
        self, model: nn.Module, parts: Sequence[nn.Module] = ()
    ) -> list[nn.Module]:
        """Takes a model or a stage, and returns its blocks."""
        plan, modules = self.strategy.plan, dict(model.named_modules())
        blocks = [modules[name] for name in self.blocks if name in modules]
        if plan.compiles_inside_checkpoints:
            self.compile(model, blocks, parts)
        if plan.checkpoints_every:
            apply_checkpointing(model, plan.checkpointed(self.blocks), plan.checkpoints_selectively)
        if not plan.compiles_inside_checkpoints:
            self.compile(model, blocks, parts)
        return blocks

    def _with_call_order(self, model: ParallelModel) -> ParallelModel:
        job, units = self.job, self.strategy.gathering_modules(model.module)
        is_static = job.model.is_ours
        if is_static or not units or self.mesh.shard.size() == 1:
            return model
        sees_all = job.parallelism.data == "fsdp" and not job.compiler.backend
        others = holders_of_parameters(model.module) if sees_all else []
        order = CallOrder(model.module, units, others, job)
        return replace(model, around_step=order.around_step, check_steps=order.check_steps)


def split_layers(workload: Workload, blocks: Sequence[str], job: Job, mesh: Mesh) -> None:
    """The techniques that act inside a block. A prediction applies these too."""
    model = workload.module
    if job.train.precision == "float8":
        convert_to_float8(model, blocks, job)
    if mesh.tensor:
        apply_tensor_parallel(workload, blocks, job, mesh.tensor)
    if mesh.expert:
        apply_expert_parallel(model, job, mesh)
    if mesh.context or plan_of(job).splits_sequence:
        complete_token_means(model, job, mesh)


def parallel_attention(workload: Workload, job: Job, mesh: Mesh) -> Context:
    """The context that every forward and backward has to run in."""
    is_packed = job.dims.tp > 1 and "packed_qkv" in (workload.tp_plan or {}).values()

    @contextmanager
    def context() -> Iterator[None]:
        with ExitStack() as contexts:
            if mesh.context:
                contexts.enter_context(attention_across(mesh.context, job))
            if is_packed:
                contexts.enter_context(replacing_attention(on_local_heads))
            yield

    return context if is_packed or mesh.context else nullcontext


def _trial_compilation(job: Job) -> AbstractContextManager[None]:
    return separate_compilation() if job.compiler.backend else nullcontext()


def _free_other_stages(model: nn.Module, kept: nn.Module) -> None:
    """Frees the parameters of other ranks' stages, if the model was not built on meta."""
    for parameter in set(model.parameters()) - set(kept.parameters()):
        if type(parameter) is nn.Parameter and not parameter.is_meta:
            parameter.data = parameter.new_empty(0)
