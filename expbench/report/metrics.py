"""A job's figures as dashboards take them."""

import math
from collections.abc import Iterator
from statistics import fmean

from expbench.results.schema import Result

Scalars = dict[str, float]


def summary_scalars(result: Result) -> Scalars:
    scalars = {
        "summary/step_ms": result.step_ms.median if result.step_ms else None,
        "summary/samples_per_s": result.throughput.samples_per_s,
        "summary/tokens_per_s": result.throughput.tokens_per_s,
        "summary/mfu": result.throughput.mfu,
        "summary/peak_memory_bytes": result.memory.peak_bytes,
        "summary/compile_cold_s": result.compile.cold_s,
    }
    steps = (
        [step for rank in result.diagnosis.ranks for step in rank.steps] if result.diagnosis else []
    )
    for part in ("compute", "exposed_comm", "idle") if steps else ():
        scalars[f"trace/{part}_ms"] = fmean(getattr(step, f"{part}_us") for step in steps) / 1000
    return _known(scalars)


def step_scalars(result: Result) -> Iterator[Scalars]:
    """The timed steps of every launch, one launch after another."""
    batch = result.config["train"]["global_batch_size"]
    for launch in result.launches:
        losses = launch.losses[-len(launch.step_ms) :]
        for index, (step_ms, loss) in enumerate(zip(launch.step_ms, losses, strict=True)):
            yield _known(
                {
                    "step/time_ms": step_ms,
                    "step/device_time_ms": launch.device_ms[index] if launch.device_ms else None,
                    "step/loss": math.nan if loss is None else loss,
                    "step/samples_per_s": batch * 1000 / step_ms,
                    "step/peak_memory_bytes": result.memory.peak_bytes,
                }
            )


def _known(scalars: dict[str, float | None]) -> Scalars:
    return {tag: value for tag, value in scalars.items() if value is not None}
