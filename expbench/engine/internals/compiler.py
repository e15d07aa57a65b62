"""The settings, caches and counters of dynamo and inductor."""

import logging
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from torch._dynamo.convert_frame import FRAME_COMPILE_COUNTER
from torch._dynamo.utils import calculate_time_spent, counters, graph_break_reasons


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
