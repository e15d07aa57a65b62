"""The document of `expbench predict`, and the lines that describe a hardware profile."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from expbench.config.hardware import Profile
from expbench.prediction.charts import label, prediction_charts
from expbench.report.document import (
    Answer,
    Block,
    Charts,
    Document,
    Lines,
    Table,
    Text,
)
from expbench.report.fitting import wrapped
from expbench.report.fixes import fixes_block
from expbench.results.prediction import Prediction
from expbench.results.schema import Result
from expbench.results.units import counted, figure, percent, size
from expbench.sweep.report.notes import job_suffix
from expbench.sweep.report.wording import abridged

DISCLAIMER = "These are predictions: nothing was run. The range holds 80% of the validation runs."

# Each column's value, by which it sorts, and how that is written.
_COLUMNS: dict[str, tuple[Callable[[Prediction], Any], Callable[[Any], str]]] = {
    "predicted ms": (lambda job: job.step_ms, figure),
    "range ms": (lambda job: job.step_ms_range, lambda ends: " to ".join(map(figure, ends))),
    "samples/s": (lambda job: None if job.tokens_per_s else job.samples_per_s, figure),
    "tokens/s": (lambda job: job.tokens_per_s, figure),
    "per GPU": (lambda job: job.speed_per_rank or None, figure),
    "MFU": (lambda job: job.mfu, percent),
    "peak memory": (lambda job: job.peak_bytes, size),
    "fits": (lambda job: None if job.fits is None else int(job.fits), ("NO", "yes").__getitem__),
    "days": (lambda job: job.days, figure),
    "GPU hours": (lambda job: job.gpu_hours, figure),
    "cost": (lambda job: job.cost, figure),
}
_MINOR_COLUMNS = ("range ms", "MFU", "per GPU", "GPU hours")


def prediction_document(jobs: Sequence[Prediction], anchors: Sequence[Result]) -> Document:
    keys = _varying_keys(jobs)
    charts = Charts(
        partial(prediction_charts, jobs, keys, anchors),
        caption="Hollow points are predicted, and a cross does not fit.",
    )
    answer = Answer(list(_conclusions(jobs)))
    details: list[Block] = [charts, _table(jobs), Lines(list(_notes(jobs)), "warning")]
    models = abridged(list(dict.fromkeys(job.model for job in jobs if job.model)), 4)
    hardware = abridged(list(dict.fromkeys(job.hardware for job in jobs)), 4)
    return Document(
        body=[*details, *_fixes(jobs)] if len(jobs) > 1 else [*_fixes(jobs), *details],
        summary=[answer],
        title=f"Prediction of {models or 'jobs'} on {hardware}",
        subtitle=f"{counted(len(jobs), 'job')} predicted, {len(anchors)} measured",
    )


def _fixes(jobs: Sequence[Prediction]) -> Iterator[Block]:
    for number, job in enumerate(jobs):
        if job.fixes or (job.fix_notes and len(jobs) == 1):
            heading = wrapped(f"For {_name(number, jobs)}:") if len(jobs) > 1 else []
            yield fixes_block(job.fixes, job.fix_notes, heading)


def _table(jobs: Sequence[Prediction]) -> Table:
    keys = _varying_keys(jobs)
    columns = {k: v for k, v in _COLUMNS.items() if any(v[0](job) is not None for job in jobs)}
    if len({job.world_size for job in jobs if job.world_size}) < 2:
        columns.pop("per GPU", None)
    rows = [
        [
            *(str(number), *(job.overrides.get(key, "") for key in keys), job.status),
            *(_cell(value(job), write) for value, write in columns.values()),
        ]
        for number, job in enumerate(jobs)
    ]
    minor = ["status"] if all(job.status == "ok" for job in jobs) else []
    return Table(
        *("predictions", ["job", *keys, "status"], list(columns), rows),
        wraps_headings=True,
        is_sortable=True,
        minor_columns=[*minor, *_MINOR_COLUMNS],
    )


def _cell(value: Any, write: Callable[[Any], str]) -> str | Text:
    if value is None:
        return ""
    return Text(write(value), sort_value=value[0] if isinstance(value, tuple | list) else value)


def _varying_keys(jobs: Sequence[Prediction]) -> list[str]:
    keys = dict.fromkeys(key for job in jobs for key in job.overrides)
    return [key for key in keys if len({job.overrides.get(key) for job in jobs}) > 1]


def _notes(jobs: Sequence[Prediction]) -> Iterator[str]:
    """Each distinct note once, with the jobs that it applies to."""
    found = defaultdict(list)
    for number, job in enumerate(jobs):
        no_fixes = job.fix_notes if len(jobs) > 1 and not job.fixes else []
        kinds: dict[str, Sequence[str | None]]
        kinds = {job.status: [job.error], "warning": job.warnings, "note": no_fixes}
        for kind, texts in kinds.items():
            for text in filter(None, texts):
                found[kind, text].append(str(number))
    for (kind, text), numbers in found.items():
        yield f"{kind}{job_suffix(numbers, len(jobs))}: {text}"


def _conclusions(jobs: Sequence[Prediction]) -> Iterator[str]:
    timed = {number: job for number, job in enumerate(jobs) if job.step_ms}
    if len(jobs) == 1 and timed:
        yield from _details(jobs[0])
    elif fitting := {number: job for number, job in timed.items() if job.fits}:
        # Two models' samples are not the same work, and two GPUs do not have the same price.
        for model, hardware in dict.fromkeys((x.model, x.hardware) for x in fitting.values()):
            alike = [n for n, x in fitting.items() if (x.model, x.hardware) == (model, hardware)]
            best = max(alike, key=lambda n: jobs[n].speed)
            yield f"Fastest of those that fit, for {model} on {hardware}: {_name(best, jobs)}."
            if len({jobs[number].world_size for number in alike}) > 1:
                frugal = max(alike, key=lambda n: jobs[n].speed_per_rank)
                saving = _saving(jobs[frugal], jobs[best])
                yield f"  Fewest GPU hours: {_name(frugal, jobs)}{saving}."
            if priced := [number for number in alike if jobs[number].cost]:
                yield f"  Cheapest: {_name(min(priced, key=lambda n: jobs[n].cost or 0), jobs)}."
    elif timed:
        nearest = min(
            timed, key=lambda n: (jobs[n].needed_bytes or 0) / (jobs[n].capacity_bytes or 1)
        )
        yield f"None fits. The nearest is {_name(nearest, jobs)}: {_memory(jobs[nearest])}"
    for scale in dict.fromkeys(job.anchor_scale for job in timed.values() if job.anchor_scale):
        yield f"The anchor took {scale:.2f} times as long as predicted, and scales these times."
    if timed:
        yield DISCLAIMER


def _saving(frugal: Prediction, fastest: Prediction) -> str:
    if frugal is fastest:
        return ""
    hours, time = fastest.speed_per_rank / frugal.speed_per_rank, fastest.speed / frugal.speed
    return f". It needs {1 - hours:.0%} fewer than the fastest, and {figure(time)}x the time"


def profile_lines(profile: Profile, ratios: Sequence[float]) -> Iterator[str]:
    rates = ", ".join(f"{figure(rate)} in {dtype}" for dtype, rate in profile.tflops.items())
    yield (
        f"{profile.device_name or profile.name}, {counted(profile.gpus_per_node, 'rank')} on a "
        f"node. Each has {figure(profile.memory_gib)} GiB at {figure(profile.memory_gb_s)} GB/s."
    )
    yield f"TFLOP/s: {rates}"
    for curve in profile.curves:
        at_once = f", {curve.communicators} at once" if curve.communicators > 1 else ""
        yield (
            f"{curve.op} among {curve.ranks} ranks on {counted(curve.nodes, 'node')}{at_once}: "
            f"{figure(curve.busbw_gb_s)} GB/s of bus bandwidth at {size(curve.bytes[-1])}"
        )
    if ratios:
        yield (
            f"The host takes {figure(profile.operator_us)} µs for an operator. The training jobs "
            f"of the fit are predicted at {min(ratios):.2f} to {max(ratios):.2f} of their time."
        )


def _name(number: int, jobs: Sequence[Prediction]) -> str:
    settings = label(jobs[number], _varying_keys(jobs))
    return f"job {number}" + (f" ({settings})" if settings else "")


def _details(job: Prediction) -> Iterator[str]:
    rate = f"{figure(job.speed)} {'tokens' if job.tokens_per_s else 'samples'}/s"
    yield f"It {'fits' if job.fits else 'does NOT fit'} on {job.hardware}: {_memory(job)}"
    yield f"A step {'takes' if job.fits else 'would take'} {figure(job.step_ms)} ms" + (
        f", at {rate}." if job.speed else "."
    )
    yield f"Job: {job.description}"
    parts = {name: ms for name, ms in (job.breakdown_ms or {}).items() if ms}
    yield "Step: " + ", ".join(f"{_words(name)} {figure(ms)} ms" for name, ms in parts.items())
    held = {name: count for name, count in (job.peak_by_category or {}).items() if count}
    yield "Peak: " + ", ".join(f"{_words(name)} {size(count)}" for name, count in held.items())
    if job.days:
        cost = f", and costs {figure(job.cost)}" if job.cost else ""
        yield f"Training takes {figure(job.days)} days, {figure(job.gpu_hours)} GPU hours{cost}."


def _memory(job: Prediction) -> str:
    return (
        f"a rank needs {size(job.needed_bytes)} of {size(job.capacity_bytes)}, with all overheads."
    )


def _words(name: str) -> str:
    return name.replace("_", " ")
