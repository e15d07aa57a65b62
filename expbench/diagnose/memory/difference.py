"""What `compare` says about two memory snapshots."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePath

from expbench.diagnose.memory.findings import failure_message, short_path
from expbench.diagnose.memory.report import TERMINAL_ROWS, timeline_chart
from expbench.report.document import Answer, Charts, Document, Lines, Table
from expbench.report.plots import Chart
from expbench.results.memory import CATEGORIES, MemoryDiagnosis
from expbench.results.units import size


@dataclass
class Change:
    name: str  # of a category, or a line as FILE:LINE
    a_bytes: int
    b_bytes: int
    change_bytes: int


@dataclass
class MemoryDifference:
    a: MemoryDiagnosis
    b: MemoryDiagnosis
    peak_change_bytes: int  # B's less A's
    peak_ratio: float | None
    categories: list[Change]  # the largest change first
    sites: list[Change]
    warnings: list[str]


def compare_memory(a: MemoryDiagnosis, b: MemoryDiagnosis, warnings: list[str]) -> MemoryDifference:
    categories = _changes(Counter(a.by_category), Counter(b.by_category))
    sites = _changes(_by_line(a, b), _by_line(b, a))
    ratio = b.peak_bytes / a.peak_bytes if a.peak_bytes else None
    return MemoryDifference(a, b, b.peak_bytes - a.peak_bytes, ratio, categories, sites, warnings)


def _by_line(memory: MemoryDiagnosis, other: MemoryDiagnosis) -> Counter[str]:
    """Two checkouts have different folders, so a file's name is enough unless a side has two."""
    files = [{site.file for site in each.top_sites} for each in (memory, other)]
    names = [Counter(PurePath(file).name for file in each) for each in files]
    lines = Counter({"no line": memory.no_line_bytes})
    for site in memory.top_sites:
        name = PurePath(site.file).name
        is_ambiguous = any(each[name] > 1 for each in names)
        lines[f"{short_path(site.file) if is_ambiguous else name}:{site.line}"] += site.bytes
    return lines


def _changes(a: Counter[str], b: Counter[str]) -> list[Change]:
    names = [name for name in dict.fromkeys(chain(a, b)) if a[name] or b[name]]
    changes = [Change(name, a[name], b[name], b[name] - a[name]) for name in names]
    return sorted(changes, key=lambda each: -abs(each.change_bytes))


def memory_difference_document(found: MemoryDifference, title: str) -> Document:
    sides = {"A": found.a, "B": found.b}

    def table(name: str, heading: str, changes: list[Change]) -> Table:
        rows = [
            [CATEGORIES.get(x.name, x.name), size(x.a_bytes), size(x.b_bytes), _signed(x)]
            for x in changes
        ]
        return Table(name, [heading], ["A", "B", "change"], rows, range(TERMINAL_ROWS, len(rows)))

    def charts() -> Iterator[Chart]:
        for name, memory in sides.items():
            if memory.timeline:
                yield from timeline_chart(memory.timeline, f"Memory of {name} over time")

    peaks = f"B's peak is {size(found.b.peak_bytes)}, and A's is {size(found.a.peak_bytes)}"
    if change := found.peak_change_bytes:
        peaks += f": {size(abs(change))} {'more' if change > 0 else 'less'}"
        peaks += f" ({found.peak_ratio:.2f}x)" if found.peak_ratio else ""
    failures = [f"{name}: {failure_message(x)}" for name, x in sides.items() if x.ran_out]
    notes = [f"{name}: {note}" for name, memory in sides.items() for note in memory.notes]
    return Document(
        body=[
            Charts(charts),
            table("categories", "category", found.categories),
            table("sites", "line", found.sites),
            Lines(notes, "quiet"),
        ],
        summary=[Answer([f"{peaks}."]), Lines(failures, "finding")],
        warnings=found.warnings,
        title=title,
        subtitle="two memory snapshots",
    )


def _signed(change: Change) -> str:
    count = change.change_bytes
    return f"{'+' if count > 0 else '-'}{size(abs(count))}" if count else ""
