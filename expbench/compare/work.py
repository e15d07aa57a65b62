"""A job's unit of work. Wherever jobs are compared, faster means less time per unit."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from expbench.compare.estimator import Ratio, Series, named_series
from expbench.results.schema import Launch, Result

Unit = Literal["token", "sample", "step"]


def common_unit(results: Sequence[Result]) -> Unit | None:
    """Unpadded tokens if all jobs count them, else samples, else steps if the inputs match."""
    if all(result.throughput.tokens_per_step for result in results):
        return "token"
    if all(result.throughput.samples_per_step for result in results):
        return "sample"
    if len(results) == 1 or not any(result.launches for result in results):  # as for collectives
        return "step"
    inputs = {step_inputs(result) for result in results}
    return "step" if len(inputs) == 1 and None not in inputs else None


def shown_unit(results: Sequence[Result]) -> Unit | None:
    """The unit to show: samples if all have the same token count, as the ratios are equal."""
    lengths = {result.model.tokens_per_sample for result in results}
    unit = common_unit(results)
    return "sample" if unit == "token" and len(lengths) == 1 and None not in lengths else unit


def step_inputs(result: Result) -> str | None:
    """Equal for scripts whose steps have inputs of the same shapes. None if they were not seen."""
    inputs = result.model.step_inputs or result.model.flops_per_step
    return f"{inputs} on {result.job.processes} ranks" if inputs else None


def workload_of(result: Result) -> str:
    """A string that is equal for jobs that do the same work for each unit."""
    job = result.job
    what: list[object] = [job.model.name, job.model.builder, job.model.factory, job.model.args]
    if (script := job.script).is_given:  # any argument may change a model of unknown size
        what += [
            script.path,
            result.model.parameters or [script.command, script.args, script.flags],
        ]
    if (lora := job.model.lora).rank:
        what += [lora.rank, sorted(lora.targets)]
    what += ["synthetic"] if job.data.synthetic and result.phases_ms.data is not None else []
    shapes = result.model.sample_shapes or []
    if job.train.loss_chunks > 1 and not job.model.is_custom:
        shapes = shapes[:1]  # its labels are then an input too
    optimizer = job.train.optimizer if job.train.mode == "full" else None
    return json.dumps([what, shapes, job.train.mode, optimizer == "none"], sort_keys=True)


def per_step(result: Result, unit: Unit, launch: Launch | None = None) -> float:
    """The units of work in one step. A `launch` that has its own count takes precedence."""
    if unit == "step":
        return 1
    sources = (launch, result.throughput) if launch else (result.throughput,)
    return next(filter(None, (getattr(each, f"{unit}s_per_step") for each in sources)))


def rate(result: Result, unit: Unit) -> float:
    """Units per second."""
    assert result.step_ms is not None
    return 1000 * per_step(result, unit) / result.step_ms.mean


def time_per_unit(result: Result, unit: Unit) -> Series:
    series = Series.of_steps(result)
    amounts = (per_step(result, unit, launch) for launch in result.launches)
    return replace(series, times=[ms / n for ms, n in zip(series.times, amounts, strict=True)])


def time_ratio(a: Result, b: Result, comparisons: int = 1) -> Ratio | None:
    """B's time for one unit over A's. None if they have no unit in common."""
    unit = common_unit([a, b])
    return unit and Ratio(time_per_unit(a, unit), time_per_unit(b, unit), comparisons)


def paired_series(a: Result, b: Result) -> dict[str, tuple[Series, Series]]:
    """What both jobs timed, by name: the time for one unit, or for each of their collectives."""
    if a.launches and b.launches:
        unit = common_unit([a, b])
        return {"": (time_per_unit(a, unit), time_per_unit(b, unit))} if unit else {}
    ours, theirs = named_series(a), named_series(b)
    return {name: (series, theirs[name]) for name, series in ours.items() if name in theirs}


def objective(result: Result) -> float | None:
    """What one of Hydra's optimizing sweepers maximizes. None if the job's work is unknown."""
    unit = shown_unit([result])
    return rate(result, unit) if result.step_ms and unit and unit != "step" else None
