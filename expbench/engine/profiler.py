"""A chrome trace of a few steps. It runs last: steps stay slower once a profiler has been on."""

import gzip
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, record_function, schedule

from expbench.engine.step import TrainStep
from expbench.parallel.mesh import synchronize
from expbench.results.directory import RunDirectory, replacing


class _Event(msgspec.Struct):
    name: str = ""


class _Trace(msgspec.Struct):
    traceEvents: list[_Event]


def record_trace(step: TrainStep, device: torch.device, directory: RunDirectory) -> None:
    steps = step.job.profiler.steps
    activities = {ProfilerActivity.CPU, getattr(ProfilerActivity, device.type.upper())}
    plan = schedule(wait=0, warmup=1, active=steps, repeat=1)
    with profile(activities=activities, schedule=plan) as profiler:
        dist.barrier()  # profilers take different times to start
        for _ in range(1 + steps):
            step(record_function)
            synchronize(device)
            profiler.step()
    # Staged outside traces/, where other tools take every file for a trace.
    with replacing(directory.trace_file(dist.get_rank()), staging=directory.path) as temporary:
        profiler.export_chrome_trace(str(temporary))
        _check(temporary)


def _check(file: Path) -> None:
    try:
        trace = msgspec.json.decode(gzip.decompress(file.read_bytes()), type=_Trace)
    except (OSError, msgspec.DecodeError) as error:
        message = f"The profiler wrote an invalid trace ({error}). Use profiler=none to go without."
        raise RuntimeError(message) from None
    if not any(event.name == "forward" for event in trace.traceEvents):
        raise RuntimeError("The profiler recorded no step. Is another profiler running?")
