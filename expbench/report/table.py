"""What a command ends with: a table sorted by throughput, then reasons and warnings."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from expbench.analysis.statistics import relative_error
from expbench.report.wording import (
    VERDICTS,
    counted,
    describe_verification,
    figure,
    size,
    varying_keys,
)
from expbench.results.schema import Result

_UNLIMITED_WIDTH = 10_000  # a file or a pipe has no edge to wrap at


def _interval(result: Result) -> str:
    share = relative_error(result.step_ms) if result.step_ms else None
    return "" if share is None else f"±{share:.1%}"


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


_COLUMNS: dict[str, Callable[[Result], str]] = {
    "samples/s": lambda r: figure(r.throughput.samples_per_s),
    "tokens/s": lambda r: figure(r.throughput.tokens_per_s),
    "step ms": lambda r: figure(r.step_ms.median if r.step_ms else None),
    "95% CI": _interval,
    "MFU": lambda r: _percent(r.throughput.mfu),
    "peak memory": lambda r: size(r.memory.peak_bytes),
    "bubble": lambda r: _percent(r.pipeline.measured_bubble if r.pipeline else None),
    "verify": lambda r: VERDICTS[r.verification.passed] if r.verification else "",
    "compile s": lambda r: figure(r.compile.cold_s),
}


def print_results(results: Sequence[Result], directory: Path) -> None:
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH, highlight=False)
    table = _table(results)
    # Better to run over a narrow terminal's edge than to cut a figure short.
    roomy = console.options.update_width(_UNLIMITED_WIDTH)
    console.width = max(console.width, console.measure(table, options=roomy).maximum)
    console.print()
    console.print(table)
    console.print()
    details = _details(results[0]) if len(results) == 1 else ()
    for line in (*details, *_notes(results), f"Results are in {directory}"):
        console.print(Text(line), soft_wrap=True)


def _table(results: Sequence[Result]) -> Table:
    keys = varying_keys(results)
    # `parallelism.bucket_cap_mb` is headed by two lines, to keep the table narrow.
    labels = {key.replace(".", ".\n", 1): key for key in keys}
    columns = {name: cell for name, cell in _COLUMNS.items() if any(map(cell, results))}
    names = ["job"] if len(results) > 1 else []

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in (*names, *labels, "status"):
        table.add_column(Text(heading))
    for heading in columns:
        table.add_column(heading.replace(" ", "\n") if keys else heading, justify="right")
    for result in sorted(results, key=_rank):
        cells = [
            *(result.name for _ in names),
            *(result.overrides.get(key, "") for key in keys),
            result.status,
            *(cell(result) for cell in columns.values()),
        ]
        table.add_row(*map(Text, cells), style=None if result.status == "ok" else "dim")
    return table


def _rank(result: Result) -> tuple[bool, float]:
    return result.status != "ok", -(result.throughput.samples_per_s or 0)


def _details(result: Result) -> Iterator[str]:
    if not result.launches:
        return
    model, built = result.model, result.compile
    flops = f", {figure(model.flops_per_step / 1e9)} GFLOP a step" if model.flops_per_step else ""
    shapes = ", ".join(" x ".join(map(str, shape)) for shape in model.input_shapes or ())
    yield f"Model: {model.parameters:,} parameters{flops}; inputs {shapes}"
    phases = {name: ms for name, ms in vars(result.phases_ms).items() if ms is not None}
    yield "Phases: " + ", ".join(f"{name} {figure(ms)} ms" for name, ms in phases.items())
    steps = counted(len(result.launches[0].step_ms), "timed step")
    yield f"Measured: {counted(len(result.launches), 'launch')} of {steps}"
    if plan := result.pipeline:
        yield (
            f"Pipeline: cut before {', '.join(plan.cuts)}; stages take "
            f"{', '.join(map(figure, plan.stage_ms))} ms a microbatch; bubble "
            f"{_percent(plan.predicted_bubble)} predicted, "
            f"{_percent(plan.measured_bubble)} measured"
        )
    if result.verification:
        yield f"Verification: {describe_verification(result)}"
    if built.graphs is not None:
        warm = f", warm {figure(built.warm_s)} s" if built.warm_s is not None else ""
        yield (
            f"Compile: cold {figure(built.cold_s)} s{warm}; {counted(built.graphs, 'graph')}, "
            f"{counted(built.graph_breaks or 0, 'graph break')}, "
            f"{counted(built.recompiles or 0, 'recompile')}"
        )


def _notes(results: Sequence[Result]) -> Iterator[str]:
    """Each sentence once, with the jobs that it is about."""
    notes: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result in results:
        if result.error:
            rank = "" if result.error.rank is None else f"rank {result.error.rank}: "
            headline = result.error.message.partition("\n")[0]
            notes[result.status, rank + headline].append(result.name)
        for warning in result.warnings:
            notes["warning", warning].append(result.name)
    for (kind, text), names in sorted(notes.items(), key=lambda note: note[0][0] == "warning"):
        if len(results) == 1:
            yield f"{kind}: {text}"
        elif len(names) == len(results):
            yield f"{kind} (all jobs): {text}"
        else:
            yield f"{kind} ({'job' if len(names) == 1 else 'jobs'} {', '.join(names)}): {text}"
