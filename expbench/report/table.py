"""What a command ends with: a table sorted by throughput, reasons and warnings, and the answer."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from expbench.analysis.ranking import ranked
from expbench.report.answer import answers
from expbench.report.columns import columns_for
from expbench.report.details import COLLECTIVE_FIGURES, collective_rows, detail_lines, fit_lines
from expbench.report.diagnosis import finding_lines
from expbench.report.placement import placement_notes
from expbench.report.terminal import grid, show
from expbench.report.units import counted, figure, size
from expbench.results.collection import setting, varying_keys
from expbench.results.schema import OPEN, Result

_NOTES_SHOWN = 12  # of findings, and of warnings
_JOBS_NAMED = 12
_NOISY = "Noisy results. Quiet the machine, or raise repeats."


def print_results(results: Sequence[Result], directory: Path) -> None:
    is_sweep = len(results) > 1
    tables = [_table(results)] if is_sweep or results[0].step_ms else []
    for result in results:
        if result.collectives:
            heading = f"job {result.name}" if is_sweep else "op"
            rates = grid([heading], COLLECTIVE_FIGURES, collective_rows(result))
            tables.append("\n".join([rates, *fit_lines(result)]))
    details = () if is_sweep else detail_lines(results[0])
    closing = list(_answers(results)) if is_sweep else []
    if any(result.status in OPEN for result in results):
        closing.append(f"Not finished: see `expbench status {shlex.quote(str(directory))}`.")
    page = ", with report.html" if (directory / "report.html").exists() else ""
    notes = "\n".join([*details, *_notes(results)])
    show([*tables, notes], [*closing, f"Results are in {directory}{page}"])


def print_status(results: Sequence[Result], in_slurm: Mapping[str, str]) -> None:
    keys = varying_keys(results)
    rows = [
        [
            result.name,
            *(setting(result, key) for key in keys),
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


def _table(results: Sequence[Result]) -> str:
    keys, columns = varying_keys(results), columns_for(results)
    names = ["job"] if len(results) > 1 else []
    rows = [
        [
            *(result.name for _ in names),
            *(setting(result, key) for key in keys),
            result.status,
            *(column.text(result) for column in columns),
        ]
        for result in ranked(results)
    ]
    # Headings take two lines, to keep the table narrow.
    words = [*names, *(key.replace(".", ".\n", 1) for key in keys), "status"]
    return grid(words, [column.heading.replace(" ", "\n") for column in columns], rows)


def _answers(results: Sequence[Result]) -> Iterator[str]:
    for answer in answers(results):
        if len(answer.contest.jobs) > 1:
            yield f"Fastest for {answer.workload}: {answer.headline}."
            yield from (f"  {line}" for line in answer.lines)
            yield f"  To run it again: {answer.contest.best.command}"
    yield from placement_notes(results)


def _headline(result: Result) -> str:
    assert result.error is not None
    rank = "" if result.error.rank is None else f"rank {result.error.rank}: "
    return rank + result.error.message.partition("\n")[0]


def _notes(results: Sequence[Result]) -> Iterator[str]:
    """Each sentence once, with the jobs that it is about; those of the best jobs first."""
    notes: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for result in ranked(results):
        if result.error:
            notes[result.status][_headline(result)].append(result.name)
        for line in finding_lines(result.diagnosis) if result.diagnosis else ():
            notes["finding"][line].append(result.name)
        for warning in result.warnings:
            is_noise = len(results) > 2 and warning.startswith("Noisy result")
            notes["warning"][_NOISY if is_noise else warning].append(result.name)
    for kind in sorted(notes, key=lambda kind: (kind == "warning", kind == "finding")):
        for text, names in list(notes[kind].items())[:_NOTES_SHOWN]:
            yield f"{kind}{_about(names, len(results))}: {text}"
        if len(notes[kind]) > _NOTES_SHOWN:
            yield f"{kind}: {len(notes[kind]) - _NOTES_SHOWN} more are in the report."


def _about(names: Sequence[str], jobs: int) -> str:
    if len(names) == jobs:
        return " (all jobs)" if jobs > 1 else ""
    listed = ", ".join(sorted(names, key=lambda name: name.zfill(8))[:_JOBS_NAMED])
    return f" (job{'s' * (len(names) > 1)} {listed}{', ...' * (len(names) > _JOBS_NAMED)})"
