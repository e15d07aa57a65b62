"""What a command ends with: a table sorted by throughput, then reasons and warnings."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from rich.table import Table

from expbench.analysis.statistics import relative_error
from expbench.report.terminal import grid, show
from expbench.report.wording import (
    VERDICTS,
    counted,
    describe_verification,
    figure,
    placement_note,
    size,
    varying_keys,
)
from expbench.results.schema import OPEN, Result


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
    is_training = any(result.config["task"] == "train" for result in results)
    tables = [_table(results)] if is_training or len(results) > 1 else []
    tables += [_collectives(results)] if any(result.collectives for result in results) else []
    details = _details(results[0]) if len(results) == 1 else ()
    lines = [*details, *_fits(results), *_notes(results), *_placement(results)]
    if any(result.status in OPEN for result in results):
        lines.append(f"Not finished: see `expbench status {shlex.quote(str(directory))}`.")
    show(tables, [*lines, f"Results are in {directory}"])


def print_status(results: Sequence[Result], in_slurm: Mapping[str, str]) -> None:
    keys = varying_keys(results)
    rows = [
        [
            result.name,
            *(result.overrides.get(key, "") for key in keys),
            result.status,
            f"{result.launches_done}/{result.config['repeats']}",
            _headline(result) if result.error else in_slurm.get(result.name, ""),
        ]
        for result in results
    ]
    show([grid(["job", *keys, "status", "launches", ""], [], rows)], [])


def print_nodes(result: Result) -> None:
    rows = [
        [
            node.name,
            ",".join(map(str, node.ranks)),
            ", ".join(f"{count} x {name}" for name, count in Counter(node.devices).items()),
            f"{node.interface} {node.address}",
            ", ".join(f"{package} {version}" for package, version in node.versions.items()),
        ]
        for node in (result.environment.nodes if result.environment else ())
    ]
    lines = [
        f"{row.op} of {size(row.bytes)}: {figure(row.time_us / 1000)} ms"
        + (f", {figure(row.busbw_gb_s)} GB/s of bus bandwidth" if row.busbw_gb_s else "")
        + f", {counted(row.wrong, 'wrong value')}"
        for row in result.collectives
    ]
    tables = [grid(["node", "ranks", "devices", "interface", "versions"], [], rows)] if rows else []
    show(tables, [*lines, *_notes([result])])


def _collectives(results: Sequence[Result]) -> Table:
    names = ["job"] if len(results) > 1 else []
    rows = [
        [
            *(result.name for _ in names),
            row.op,
            size(row.bytes),
            *map(figure, (row.time_us, row.algbw_gb_s, row.busbw_gb_s)),
            str(row.wrong),
        ]
        for result in results
        for row in result.collectives
    ]
    return grid([*names, "op"], ["size", "time µs", "algbw GB/s", "busbw GB/s", "wrong"], rows)


def _fits(results: Sequence[Result]) -> Iterator[str]:
    for result in results:
        job = f" (job {result.name})" if len(results) > 1 else ""
        for fit in result.collective_fits:
            rate = f", then {figure(fit.busbw_gb_s)} GB/s of busbw" if fit.busbw_gb_s else ""
            yield f"{fit.op}{job}: {figure(fit.latency_us)} µs of latency{rate}"


def _placement(results: Sequence[Result]) -> Iterator[str]:
    if note := placement_note(results):
        yield f"note: {note}"


def _table(results: Sequence[Result]) -> Table:
    keys = varying_keys(results)
    # `parallelism.bucket_cap_mb` is headed by two lines, to keep the table narrow.
    labels = {key.replace(".", ".\n", 1): key for key in keys}
    columns = {name: cell for name, cell in _COLUMNS.items() if any(map(cell, results))}
    names = ["job"] if len(results) > 1 else []

    rows = [
        [
            *(result.name for _ in names),
            *(result.overrides.get(key, "") for key in keys),
            result.status,
            *(cell(result) for cell in columns.values()),
        ]
        for result in sorted(results, key=_rank)
    ]
    figures = [heading.replace(" ", "\n") if keys else heading for heading in columns]
    return grid([*names, *labels, "status"], figures, rows)


def _headline(result: Result) -> str:
    assert result.error is not None
    rank = "" if result.error.rank is None else f"rank {result.error.rank}: "
    return rank + result.error.message.partition("\n")[0]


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
            notes[result.status, _headline(result)].append(result.name)
        for warning in result.warnings:
            notes["warning", warning].append(result.name)
    for (kind, text), names in sorted(notes.items(), key=lambda note: note[0][0] == "warning"):
        if len(results) == 1:
            yield f"{kind}: {text}"
        elif len(names) == len(results):
            yield f"{kind} (all jobs): {text}"
        else:
            yield f"{kind} ({'job' if len(names) == 1 else 'jobs'} {', '.join(names)}): {text}"
