"""A few steps under a profiler. They run last: steps stay slower once one has been on."""

import gzip
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, record_function, schedule

from expbench.engine.pulse import Pulse
from expbench.engine.step import TrainStep
from expbench.parallel.mesh import synchronize
from expbench.parallel.model import Phase
from expbench.results.directory import RunDirectory, replacing

_CLOCK_ROUNDS = 20


class _Event(msgspec.Struct, gc=False):
    name: str = ""
    cat: str = ""


class _Trace(msgspec.Struct):
    traceEvents: list[_Event]


def record_trace(
    step: TrainStep, device: torch.device, directory: RunDirectory, pulse: Pulse
) -> None:
    job, options = step.job, step.job.profiler
    offset_ns = clock_offset_ns(device)
    count = options.wait + options.warmup + options.steps
    if dist.get_rank() not in job.profiled_ranks:
        _run(step, device, pulse, count, nullcontext)
        return
    profiler = profile(
        activities={ProfilerActivity.CPU, getattr(ProfilerActivity, device.type.upper())},
        schedule=schedule(wait=options.wait, warmup=options.warmup, active=options.steps, repeat=1),
        # NCCL's events give their sizes anyway; gloo's only with shapes.
        record_shapes=options.shapes or (device.type == "cpu" and job.ranks > 1),
        with_stack=options.stacks,
        profile_memory=options.memory,
    )
    profiler.preset_metadata_json("clockOffsetNanoseconds", str(offset_ns))
    with profiler:
        _run(step, device, pulse, count, record_function, profiler.step)
    # Kineto writes the file's path into it unescaped, so that must be a plain one.
    with tempfile.TemporaryDirectory(prefix="expbench-") as scratch:
        profiler.export_chrome_trace(f"{scratch}/trace.json")
        content = Path(scratch, "trace.json").read_bytes()
    _check(content, device, options.steps)
    # Staged outside traces/, where other tools take every file for a trace.
    with replacing(directory.trace_file(dist.get_rank()), staging=directory.path) as temporary:
        temporary.write_bytes(gzip.compress(content, compresslevel=3))


def mark_for_nsys(step: TrainStep, device: torch.device, pulse: Pulse) -> Iterator[str]:
    """Yields a warning if nothing is listening."""
    options = step.job.profiler
    is_chosen = dist.get_rank() in step.job.profiled_ranks
    _run(step, device, pulse, options.wait + options.warmup, nullcontext)
    with torch.cuda.profiler.profile() if is_chosen else nullcontext():
        with torch.autograd.profiler.emit_nvtx(enabled=is_chosen):
            _run(step, device, pulse, options.steps, torch.cuda.nvtx.range)
        dist.barrier()  # the first rank to stop ends the capture for its whole node
    if "NSYS_PROFILING_SESSION_ID" not in os.environ:
        yield (
            "Nsight Systems does not seem to be recording: start with `nsys profile "
            "--capture-range=cudaProfilerApi --capture-range-end=stop expbench ...`."
        )


def clock_offset_ns(device: torch.device) -> int:
    """How far this host's clock is ahead of rank 0's; 0 if that cannot be told from 0.

    No rank leaves an all-reduce before all have entered, which bounds the offset on both sides.
    """
    token, readings = torch.zeros(1, device=device), []
    for _ in range(_CLOCK_ROUNDS):
        entered = time.time_ns()
        dist.all_reduce(token)
        synchronize(device)
        readings.append((entered, time.time_ns()))
    mine = torch.tensor(readings, device=device)
    first = mine.clone()
    dist.broadcast(first, 0)
    low, high = int((mine[:, 0] - first[:, 1]).max()), int((mine[:, 1] - first[:, 0]).min())
    return 0 if low <= 0 <= high else (low + high) // 2


def _run(
    step: TrainStep,
    device: torch.device,
    pulse: Pulse,
    count: int,
    phase: Phase,
    after_each: Callable[[], None] = lambda: None,
) -> None:
    dist.barrier()  # profilers take different times to start
    for _ in range(count):
        pulse.beat()
        step(phase)
        synchronize(device)
        after_each()


def _check(content: bytes, device: torch.device, steps: int) -> None:
    try:
        events = msgspec.json.decode(content.decode(errors="replace"), type=_Trace).traceEvents
    except msgspec.DecodeError as error:
        raise RuntimeError(
            f"The profiler wrote an invalid trace ({error}). Try profiler.stacks=false, or look "
            "for a quote in the name of a range, or a full temporary folder."
        ) from None
    if len({event.name for event in events if event.name.startswith("ProfilerStep#")}) < steps:
        raise RuntimeError("The profiler recorded no step. Is another profiler running?")
    if device.type != "cpu" and not any(event.cat == "kernel" for event in events):
        raise RuntimeError(
            "The profiler recorded no kernel: another tool may hold CUPTI, or you may lack the "
            "permission. Use profiler=none to go without."
        )
