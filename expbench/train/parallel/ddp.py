"""DistributedDataParallel, its communication hooks, and ZeRO-1."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from expbench.compat.modules import ddp_bucket_bytes
from expbench.config.errors import Conflict
from expbench.config.strategies import POWERSGD_PLAIN_STEPS, TORCHS_BUCKET_MB
from expbench.train.parallel.base import DataParallel
from expbench.train.parallel.buckets import GradientBuckets, GroupOf
from expbench.train.parallel.comm_hooks import bf16_hook, powersgd_hook
from expbench.train.parallel.dtypes import DTYPES
from expbench.train.parallel.model import ParallelModel
from expbench.train.parallel.partwise import PartwiseDdp
from expbench.train.parallel.zero import ShardedOptimizer


class Ddp(DataParallel):
    def wrap(self, model: nn.Module, blocks: Sequence[nn.Module]) -> ParallelModel:
        if not self.job.wraps_in_ddp:
            return self.wrap_stages(model, [model])
        options, group = self.job.parallelism, self.mesh.shard.get_group()
        wrapped = DistributedDataParallel(
            model,
            process_group=group,
            bucket_cap_mb=options.bucket_cap_mb,
            gradient_as_bucket_view=options.bucket_views,
            find_unused_parameters=options.find_unused_parameters,
            static_graph=options.static_graph,
        )
        state = None
        if options.skips_collectives:
            wrapped.broadcast_buffers = False  # the constructor argument was renamed in torch 2.13
            wrapped.register_comm_hook(None, debugging_hooks.noop_hook)
        elif options.comm_hook == "fp16":
            wrapped.register_comm_hook(group, default_hooks.fp16_compress_hook)
        elif options.comm_hook == "bf16":
            wrapped.register_comm_hook(group, bf16_hook)
        elif options.comm_hook == "powersgd":
            _refuse_scalars(model)
            state = PowerSGDState(group, options.powersgd_rank, POWERSGD_PLAIN_STEPS)
            wrapped.register_comm_hook(state, powersgd_hook)
        hook_state = [state.error_dict, state.p_memory_dict, state.q_memory_dict] if state else []
        return ParallelModel(
            wrapped,
            [model],
            accumulating=wrapped.no_sync,
            hidden_state=lambda: hook_state,
            bucket_bytes=partial(ddp_bucket_bytes, wrapped),
        )

    def wrap_stages(self, stages: nn.Module, parts: list[nn.Module]) -> ParallelModel:
        job, options = self.job, self.job.parallelism
        if options.skips_collectives or job.train.mode == "forward":
            return super().wrap_stages(stages, parts)
        cap_bytes = (options.bucket_cap_mb or TORCHS_BUCKET_MB) * 2**20
        dtype = DTYPES.get(options.comm_hook)
        buckets = GradientBuckets(
            parts, self._group_of, job.microbatches, cap_bytes, dtype, in_fp32=job.has_master_copy
        )
        return ParallelModel(
            stages, parts, bucket_bytes=buckets.sizes, finish_backward=buckets.finish
        )

    def wrap_parts(self, model: nn.Module, parts: Sequence[nn.Module]) -> ParallelModel:
        group = None if self.job.parallelism.skips_collectives else self.mesh.shard.get_group()
        ddp = PartwiseDdp(model, parts, lambda module: self.wrap(module, ()), group, self.job)
        return ParallelModel(
            model,
            [model],
            hidden_state=lambda: [each.hidden_state() for each in ddp.wrapped],
            bucket_bytes=lambda: [
                size for each in ddp.wrapped for size in each.bucket_bytes() or ()
            ],
            around_step=ddp.around_step,
            check_steps=ddp.check_steps,
        )

    def _group_of(self, parameter: nn.Parameter) -> dist.ProcessGroup:
        mesh = self.mesh
        if mesh.expert_shard and getattr(parameter, "device_mesh", None) == mesh.expert:
            return mesh.expert_shard.get_group()
        return mesh.shard.get_group()


class Zero1(Ddp):
    def optimizer_shards(self) -> GroupOf:
        return self._group_of

    def wrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        if self.job.wraps_in_ddp:
            return shard_optimizer_state(optimizer, self.mesh.shard.get_group())
        return ShardedOptimizer(super().wrap_optimizer(optimizer), self._group_of)


def shard_optimizer_state(
    optimizer: Optimizer, group: dist.ProcessGroup | None = None
) -> Optimizer:
    """ZeRO-1. It uses this optimizer, which has no state yet, for the rank's own parameters."""

    def with_local_groups(groups: list[dict[str, Any]]) -> Optimizer:
        optimizer.param_groups = groups
        return optimizer

    factory: Any = with_local_groups
    return ZeroRedundancyOptimizer(optimizer.param_groups, factory, group)


def _refuse_scalars(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.ndim == 0:
            raise Conflict(
                f"torch's PowerSGD fails on {name}, which has no dimensions: give it the shape "
                "(1,), or use parallelism.comm_hook=bf16."
            )
