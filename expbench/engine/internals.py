"""The engine's uses of torch's private APIs, kept together for whoever upgrades torch."""

import logging
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._dynamo
import torch.distributed as dist
from torch import Tensor
from torch._dynamo.convert_frame import FRAME_COMPILE_COUNTER
from torch._dynamo.utils import calculate_time_spent, counters, graph_break_reasons
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from expbench.parallel.parameters import local_part


def configure_dynamo(optimize_ddp: bool, compiled_units: int, verbose: bool) -> None:
    config: Any = torch._dynamo.config
    config.optimize_ddp = optimize_ddp
    # Blocks of one class and different shapes each count as a recompile, and past the limit
    # dynamo goes back to eager with no more than a log line.
    config.recompile_limit = max(config.recompile_limit, 2 * compiled_units)
    if verbose:
        torch._logging.set_logs(dynamo=logging.INFO, graph_breaks=True, recompiles=True)


def use_compile_cache(folder: Path) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")


def keep_headers_in_compile_cache() -> None:
    """Inductor shares precompiled headers machine-wide, so only the first job would be cold."""
    from torch._inductor import codecache

    headers = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], "precompiled_headers")
    codecache._HEADER_DIR, codecache._HEADER_LOCK_DIR = str(headers), str(headers / "locks")


def stop_compile_workers() -> None:
    """They may still be importing torch, on cores that the timed steps need."""
    if async_compile := sys.modules.get("torch._inductor.async_compile"):
        async_compile.shutdown_compile_workers()


def compile_seconds() -> float:
    return calculate_time_spent()["total_wall_time"]


def frames_compiled() -> int:
    return sum(FRAME_COMPILE_COUNTER.values())


def recompiles() -> int:
    return frames_compiled() - len(FRAME_COMPILE_COUNTER)


def graphs() -> int:
    # A graph that DDP's optimizer splits is one to dynamo, but several to the backend.
    return max(counters["stats"]["unique_graphs"], counters["aot_autograd"]["total"])


def graph_breaks() -> int:
    # The counter misses a branch on a tensor's value; the list misses a break with no graph before,
    # and has an entry for each piece that DDP's optimizer makes on purpose.
    listed = [entry for entry in graph_break_reasons if not entry.reason.startswith("DDPOptimizer")]
    return max(sum(counters["graph_break"].values()), len(listed))


def gave_up_recompiling() -> bool:
    return any("recompile limit" in reason.lower() for reason in counters["unimplemented"])


def skipped_cuda_graphs() -> bool:
    return counters["inductor"]["cudagraph_skips"] > 0


def bucket_and_schedule_collectives(bucket_mb: float | None) -> None:
    from torch._inductor import config

    config.bucket_all_gathers_fx = config.bucket_reduce_scatters_fx = "all"
    config.reorder_for_compute_comm_overlap = True
    config.reorder_for_compute_comm_overlap_passes = ["sink_waits", "raise_comms"]
    if bucket_mb:
        size: Any = partial(_constant, bucket_mb)  # not a lambda, which the cache cannot pickle
        config.bucket_all_gathers_fx_bucket_size_determinator = size
        config.bucket_reduce_scatters_fx_bucket_size_determinator = size


def _constant(value: float, _: int) -> float:
    return value


class AgreeingScaler(torch.amp.GradScaler):
    """For ranks that hold different gradients: an overflow on any makes all skip the update."""

    def _unscale_grads_(
        self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        by_dtype = defaultdict(list)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_dtype[parameter.grad.dtype].append(local_part(parameter.grad))
        for gradients in by_dtype.values():
            torch._amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, inv_scale)
        dist.all_reduce(found_inf, dist.ReduceOp.MAX)
        return {found_inf.device: found_inf}


class Allocation(NamedTuple):
    at_ns: int
    address: int
    size: int  # negative for a release
    ranges: tuple[str, ...] = ()  # the events around it, from the outermost


def allocations(
    work: Callable[[], object], device: torch.device
) -> tuple[list[Allocation], list[int]]:
    """What `work` allocates and releases, and the times at which its gloo collectives end."""
    with torch.autograd.profiler.profile(use_kineto=True, profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    found, collective_ends = [], []
    unvisited: list[tuple[Any, tuple[str, ...]]]
    unvisited = [(event, ()) for event in profile.kineto_results.experimental_event_tree()]
    while unvisited:
        event, ranges = unvisited.pop()
        if event.tag.name == "Allocation":
            if (fields := event.extra_fields).device.type == device.type:
                found.append(Allocation(event.start_time_ns, fields.ptr, fields.alloc_size, ranges))
            continue
        inner = (*ranges, event.name)
        unvisited += [(child, inner) for child in event.children]
        if inner[-1].startswith("gloo:"):
            collective_ends.append(event.end_time_ns)
    return sorted(found), sorted(collective_ends)


def record_cuda_history(is_on: bool) -> None:
    torch.cuda.memory._record_memory_history("all" if is_on else None, max_entries=100_000)


def write_cuda_snapshot(file: Path) -> None:
    file.parent.mkdir(exist_ok=True)
    torch.cuda.memory._dump_snapshot(str(file))


class CollectiveSpy(TorchDispatchMode):
    """Tells of each collective that runs: its name, its arguments by name, and its group."""

    supports_higher_order_operators = True

    def __init__(self, note: Callable[[str, dict[str, Any], dist.ProcessGroup], None]) -> None:
        super().__init__()
        self._note = note

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled code would fall back to eager

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as the collectives behind it
        if getattr(func, "namespace", "") in ("c10d", "_c10d_functional", "_dtensor"):
            names = (argument.name for argument in func._schema.arguments)
            named = dict(zip(names, args, strict=False))
            if "process_group" in named:
                self._note(func.__name__, named, dist.ProcessGroup.unbox(named["process_group"]))
            elif group := named.get("group_name"):
                is_name = isinstance(group, str)
                self._note(
                    func.__name__, named, _resolve_process_group(group) if is_name else group
                )
        return func(*args, **kwargs or {})
