"""DistributedDataParallel, and the hooks that change how it reduces gradients."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from expbench.config.schema import POWERSGD_PLAIN_STEPS, Parallelism
from expbench.parallel.mesh import Mesh
from expbench.parallel.model import ParallelModel


def apply_ddp(model: nn.Module, options: Parallelism, mesh: Mesh) -> ParallelModel:
    group, is_silent = mesh.data.get_group(), options.data == "ddp" and not options.comms
    wrapped = DistributedDataParallel(
        model,
        process_group=group,
        bucket_cap_mb=options.bucket_cap_mb,
        gradient_as_bucket_view=options.bucket_views,
        find_unused_parameters=options.find_unused_parameters,
        static_graph=options.static_graph,
    )
    state = None
    if is_silent:
        wrapped.broadcast_buffers = False  # as an argument, it has another name from torch 2.13
        wrapped.register_comm_hook(None, debugging_hooks.noop_hook)
    elif options.comm_hook == "fp16":
        wrapped.register_comm_hook(group, default_hooks.fp16_compress_hook)
    elif options.comm_hook == "bf16":
        wrapped.register_comm_hook(group, _in_bf16)
    elif options.comm_hook == "powersgd":
        state = PowerSGDState(group, options.powersgd_rank, POWERSGD_PLAIN_STEPS)
        wrapped.register_comm_hook(state, _low_rank)
    kept = [state.error_dict, state.p_memory_dict, state.q_memory_dict] if state else []
    return ParallelModel(wrapped, [model], wrapped.no_sync, hidden_state=lambda: kept)


def bucket_bytes(model: nn.Module) -> list[int] | None:
    """The buckets in use now: DDP starts with a guess, and rebuilds them after the first step."""
    if not isinstance(model, DistributedDataParallel):
        return None
    facts = model._get_ddp_logging_data()
    sizes = facts.get("rebuilt_bucket_sizes") or facts["bucket_sizes"]
    return [int(size) for size in sizes.split(",")]


def _in_bf16(group: Any, bucket: dist.GradBucket) -> Future[Tensor]:
    """DDP refuses this hook off NCCL by its name alone; gloo reduces bf16 well."""
    return default_hooks.bf16_compress_hook(group, bucket)


def _low_rank(state: PowerSGDState, bucket: dist.GradBucket) -> Future[Tensor]:
    reduced = powerSGD_hook(state, bucket)
    if bucket.buffer().is_cpu:  # gloo hangs when two buckets' chains of all-reduces interleave
        reduced.wait()
    return reduced
