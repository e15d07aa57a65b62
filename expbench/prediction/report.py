"""The document of `expbench predict`, and the lines that describe a hardware profile."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial

import msgspec

from expbench.config.hardware import Profile
from expbench.prediction.charts import label, prediction_charts
from expbench.report.document import (
    Answer,
    Block,
    Charts,
    Document,
    Lines,
    PageOnly,
    Table,
    TextOnly,
)
from expbench.report.fixes import WIDTH, fixes_block, wrapped
from expbench.report.terminal import to_terminal
from expbench.results.prediction import Prediction
from expbench.results.schema import Result
from expbench.results.units import counted, figure, percent, size
from expbench.sweep.report.notes import job_suffix

DISCLAIMER = "These are predictions: nothing was run. The range holds 80% of the validation runs."

_COLUMNS: dict[str, Callable[[Prediction], str]] = {
    "predicted ms": lambda job: figure(job.step_ms),
    "range ms": lambda job: " to ".join(map(figure, job.step_ms_range or ())),
    "samples/s": lambda job: "" if job.tokens_per_s else figure(job.samples_per_s),
    "tokens/s": lambda job: figure(job.tokens_per_s),
    "MFU": lambda job: percent(job.mfu),
    "peak memory": lambda job: size(job.peak_bytes),
    "fits": lambda job: "" if job.fits is None else "yes" if job.fits else "NO",
    "days": lambda job: figure(job.days),
    "cost": lambda job: figure(job.cost),
}
_DISPENSABLE = ("status", "range ms", "MFU")


def prediction_document(jobs: Sequence[Prediction], anchors: Sequence[Result]) -> Document:
    charts = Charts(
        partial(prediction_charts, jobs, _varying_keys(jobs), anchors),
        caption="Hollow points are predicted, and a cross does not fit.",
    )
    return Document(
        body=[
            charts,
            PageOnly(lambda: [_table(jobs)]),
            TextOnly(lambda: [_narrow_table(jobs)]),
            *_wrapped(partial(Lines, style="warning"), _notes(jobs)),
        ],
        summary=[*_wrapped(Answer, _conclusions(jobs)), *_fixes(jobs)],
        title="Prediction",
        subtitle=f"{counted(len(jobs), 'job')} predicted, {len(anchors)} measured",
    )


def _wrapped(block: Callable[[list[str]], Block], texts: Iterable[str]) -> Iterator[Block]:
    """A page breaks long lines by itself."""
    whole = list(texts)
    yield PageOnly(lambda: [block(whole)])
    yield TextOnly(lambda: [block([line for text in whole for line in _lines(text)])])


def _lines(text: str) -> list[str]:
    return [line for paragraph in text.splitlines() for line in wrapped(paragraph)]


def _fixes(jobs: Sequence[Prediction]) -> Iterator[Block]:
    for number, job in enumerate(jobs):
        if job.fixes or (job.fix_notes and len(jobs) == 1):
            heading = wrapped(f"For {_name(number, jobs)}:") if len(jobs) > 1 else []
            yield fixes_block(job.fixes, job.fix_notes, heading)


def _table(jobs: Sequence[Prediction], hidden: Collection[str] = ()) -> Table:
    cells: dict[str, Callable[[Prediction], str]] = {
        key: partial(_override, key) for key in _varying_keys(jobs)
    }
    if "status" not in hidden or any(job.status != "ok" for job in jobs):
        cells["status"] = lambda job: job.status
    columns = {k: cell for k, cell in _COLUMNS.items() if k not in hidden and any(map(cell, jobs))}
    rows = [
        [str(number), *(cell(job) for cell in (cells | columns).values())]
        for number, job in enumerate(jobs)
    ]
    return Table("predictions", ["job", *cells], list(columns), rows, wraps_headings=True)


def _narrow_table(jobs: Sequence[Prediction]) -> Table:
    """Leaves out columns that follow from the others, for as long as it is too wide."""
    for count in range(len(_DISPENSABLE) + 1):
        table = _table(jobs, _DISPENSABLE[:count])
        if _width(table) <= WIDTH:
            break
    return table


def _width(table: Table) -> int:
    """Of its widest cells, since rendering thousands of rows is slow."""
    widest = [max(map(str, column), key=len) for column in zip(*table.rows, strict=True)]
    text = to_terminal(Document([msgspec.structs.replace(table, rows=[widest])]))
    return max(map(len, text.splitlines()))


def _override(key: str, job: Prediction) -> str:
    return job.overrides.get(key, "")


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
    yield f"Job: {job.description}"
    parts = {name: ms for name, ms in (job.breakdown_ms or {}).items() if ms}
    yield "Step: " + ", ".join(f"{_words(name)} {figure(ms)} ms" for name, ms in parts.items())
    held = {name: count for name, count in (job.peak_by_category or {}).items() if count}
    yield "Peak: " + ", ".join(f"{_words(name)} {size(count)}" for name, count in held.items())
    yield f"It {'fits' if job.fits else 'does NOT fit'} on {job.hardware}: {_memory(job)}"
    if job.days:
        cost = f", and costs {figure(job.cost)}" if job.cost else ""
        yield f"Training takes {figure(job.days)} days, {figure(job.gpu_hours)} GPU hours{cost}."


def _memory(job: Prediction) -> str:
    return (
        f"a rank needs {size(job.needed_bytes)} of {size(job.capacity_bytes)}, with all overheads."
    )


def _words(name: str) -> str:
    return name.replace("_", " ")
