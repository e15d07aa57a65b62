"""Reasons to doubt a measurement, each with what to do about it."""

from collections.abc import Iterator, Sequence
from statistics import median

from expbench.analysis.statistics import quantile, relative_error
from expbench.config.schema import Job
from expbench.results.samples import RankRecord
from expbench.results.schema import Result

# As shares of the median step time.
WIDE_INTERVAL = 0.10  # the reach of the 95% interval across launches
WIDE_SPREAD = 0.20  # the interquartile range of one launch's steps
DRIFT = 0.15  # the last third of a launch against its first


def measurement_warnings(
    job: Job, result: Result, launches: Sequence[Sequence[RankRecord]]
) -> list[str]:
    records = [rank for ranks in launches for rank in ranks]
    warnings = [
        *(warning for record in records for warning in record.warnings),
        *_compilation(job, result, records),
        *_training(job, result, records),
        *_noise(job, result),
    ]
    return list(dict.fromkeys(warnings))


def _compilation(job: Job, result: Result, records: Sequence[RankRecord]) -> Iterator[str]:
    if result.compile.graphs == 0:
        other_scope = "blocks" if job.compiler.scope == "model" else "model"
        yield (
            "Nothing was compiled, so this is eager's time. "
            f"See why with verbose=true, or try compiler.scope={other_scope}."
        )
    if any(record.compile and record.compile.in_timed_steps for record in records):
        yield (
            "The model was compiled or recompiled in a timed step, which inflates its time. Raise "
            "train.warmup, try compiler.dynamic=true, or see the cause with verbose=true."
        )


def _training(job: Job, result: Result, records: Sequence[RankRecord]) -> Iterator[str]:
    bad_steps = [launch.losses.index(None) for launch in result.launches if None in launch.losses]
    if bad_steps:
        mend = (
            "use train.precision=bf16" if "fp16" in job.train.precision else "set train.clip_norm"
        )
        yield (
            f"The loss is non-finite (NaN or inf) at step {min(bad_steps) + 1}, and such "
            f"arithmetic can run at another speed. Lower train.lr, or {mend}."
        )
    if skipped := max(record.skipped_updates for record in records):
        yield (
            f"The gradient scaler skipped the optimizer in {skipped} timed steps, which makes them "
            "look fast. Raise train.warmup, or use train.precision=bf16."
        )
    if result.throughput.mfu and result.throughput.mfu > 1:
        yield "MFU is above 100%, so the peak is too low for this dtype. Set cluster.peak_tflops."


def _noise(job: Job, result: Result) -> Iterator[str]:
    timing = result.step_ms
    assert timing is not None
    series = [launch.step_ms for launch in result.launches]
    spread = median(_spread(steps) for steps in series)
    drift = median(_drift(steps) for steps in series)

    if (share := relative_error(timing)) and share > WIDE_INTERVAL:
        yield (
            f"Noisy result: the 95% interval across launches is ±{share:.0%}. "
            f"Quiet the machine, or use repeats={2 * job.repeats}."
        )
    elif spread > WIDE_SPREAD:
        yield (
            f"Noisy result: the middle half of a launch's steps spans {spread:.0%} of their "
            "median. Quiet the machine, or raise train.steps and repeats."
        )
    if drift < -DRIFT:
        yield f"Steps got {-drift:.0%} faster while being timed. Raise train.warmup."
    elif drift > DRIFT:
        yield (
            f"Steps got {drift:.0%} slower while being timed. Look for throttling, other load "
            "or a leak in the model, and compare jobs at the same train.steps."
        )


def _spread(steps: Sequence[float]) -> float:
    ordered = sorted(steps)
    return (quantile(ordered, 0.75) - quantile(ordered, 0.25)) / median(ordered)


def _drift(steps: Sequence[float]) -> float:
    third = len(steps) // 3
    if third < 5:  # too few to tell a trend from chance
        return 0.0
    return median(steps[-third:]) / median(steps[:third]) - 1
