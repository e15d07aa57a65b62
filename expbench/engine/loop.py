"""Warm-up and the timed steps. All that is not the step happens with the stopwatch stopped."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean, median

import torch
import torch.distributed as dist

from expbench.engine.clock import StepTime, Stopwatch
from expbench.engine.memory import current_memory
from expbench.engine.pulse import Pulse
from expbench.engine.step import TrainStep
from expbench.results.samples import LIVE_PREFIX

MIN_STEPS = 5
MAX_STEPS = 10_000  # of a count that we choose; more would only bloat the results
MAX_SCALER_RETRIES = 24  # each halves the loss scale, which starts at 2^16
_LOG_INTERVAL_MS = 1000
_LOG_EVERY_WITHOUT_WARM_UP = 10


@dataclass(frozen=True)
class Sample:
    time: StepTime
    loss: float | None  # only a pipeline's last stage has one
    update_skipped: bool


def run_step(step: TrainStep, device: torch.device) -> Sample:
    scale = step.scaler.get_scale()
    stopwatch = Stopwatch(device)
    losses = step(stopwatch.phase)
    time = stopwatch.stop()
    loss = fmean(loss.item() for loss in losses) if losses else None
    return Sample(time, loss, step.scaler.get_scale() < scale)


def warm_up(step: TrainStep, device: torch.device, pulse: Pulse) -> list[Sample]:
    """A step that the gradient scaler skips changes no weight, so it is run again."""
    samples: list[Sample] = []
    retries = MAX_SCALER_RETRIES
    while len(samples) < step.job.train.warmup:
        pulse.beat()
        sample = run_step(step, device)
        if sample.update_skipped and retries:
            retries -= 1
        else:
            samples.append(sample)
    return samples


def timed_steps(
    step: TrainStep, device: torch.device, pulse: Pulse, steps: int | None, log_every: int
) -> list[Sample]:
    """With `steps` open, the first few set the count."""
    samples: list[Sample] = []
    with _manual_garbage_collection():
        dist.barrier()
        while len(samples) < (steps or MIN_STEPS):
            pulse.beat(is_in_step=bool(samples or step.job.train.warmup))  # or it must start up
            samples.append(run_step(step, device))
            gc.collect()
            if steps is None and len(samples) == MIN_STEPS:
                fitting = step.job.train.duration_s * 1000 / _slowest_pace(samples, device)
                steps = min(max(math.ceil(fitting), MIN_STEPS), MAX_STEPS)
            if log_every and len(samples) % log_every == 0:
                _log_live_line(len(samples), steps, samples[-log_every:], device)
    return samples


def choose_log_interval(warm: Sequence[Sample], steps: int | None, device: torch.device) -> int:
    """About a line a second, and one in any case."""
    every = _LOG_EVERY_WITHOUT_WARM_UP
    if warm:
        every = math.ceil(_LOG_INTERVAL_MS / _slowest_pace(warm[-1:], device))
    return min(every, steps or MAX_STEPS)


@contextmanager
def _manual_garbage_collection() -> Iterator[None]:
    """Freezing what exists makes a full collection between steps take microseconds."""
    gc.collect()
    gc.freeze()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _slowest_pace(samples: Sequence[Sample], device: torch.device) -> float:
    pace = torch.tensor(median(sample.time.wall_ms for sample in samples), device=device)
    dist.all_reduce(pace, dist.ReduceOp.MAX)
    return pace.item()


def _log_live_line(
    done: int, steps: int | None, recent: Sequence[Sample], device: torch.device
) -> None:
    memory_name, memory_bytes = current_memory(device)
    wall_ms = median(sample.time.wall_ms for sample in recent)
    device_ms = median(sample.time.device_ms or 0 for sample in recent)
    loss = recent[-1].loss
    figures = [loss is not None, loss or 0, memory_bytes, wall_ms, device_ms]
    mine = torch.tensor(figures, device=device)
    ranks = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(ranks, mine)
    if dist.get_rank() == 0:
        table = torch.stack(ranks)
        losses = table[table[:, 0] == 1, 1]
        memory_bytes, wall_ms, device_ms = table[:, 2:].amax(0).tolist()
        on_device = f", device {device_ms:.2f} ms" if device.type != "cpu" else ""
        print(
            f"{LIVE_PREFIX}step {done}/{steps or '?'}: loss mean {losses.mean():.4f} "
            f"max {losses.max():.4f}, memory {memory_bytes / 2**20:,.0f} MiB {memory_name}, "
            f"wall {wall_ms:.2f} ms{on_device}",
            flush=True,
        )
    dist.barrier()  # or the others would wait for rank 0's write within their next step
