"""What the terminal and a page show of a memory diagnosis."""

from collections.abc import Iterator, Sequence
from functools import partial

from expbench.diagnose.memory.findings import (
    MemoryAnalysis,
    failure_message,
    peak_message,
    place,
)
from expbench.report.document import Answer, Block, Charts, Document, Lines, Table
from expbench.report.plots import Chart, chart, full_width
from expbench.results.memory import CATEGORIES, MemoryDiagnosis, OutOfMemory, Saving, Site, Usage
from expbench.results.units import counted, percent, size

TERMINAL_ROWS = 10
_PAGE_ROWS = 40
_MIN_SHARE = 0.0005  # for a line to be listed
_LIBRARY_SHARE = 0.25  # for the lines of libraries to get a table


def snapshot_document(analysis: MemoryAnalysis, title: str, ending: Sequence[Block]) -> Document:
    """`ending` says what to change."""
    memory = analysis.memory
    findings = [f"{finding.kind}: {finding.message}" for finding in analysis.findings]
    summary: list[Block] = [Lines(findings, "finding"), *ending]
    if memory is None:
        return Document(summary=summary, warnings=analysis.warnings, title=title)
    if not memory.is_at_failure:
        summary.insert(0, Answer([peak_message(memory)]))
    return Document(
        body=[_devices_table(memory), *memory_blocks(memory)],
        summary=summary,
        warnings=analysis.warnings,
        title=title,
        subtitle=f"the memory of {memory.device}, from {memory.file}",
    )


def failure_blocks(failure: OutOfMemory | None) -> list[Block]:
    """For a measured job. Nothing if its rank left no snapshot."""
    if not (failure and failure.memory):
        return []
    return [Lines([failure_message(failure.memory)], "finding"), *memory_blocks(failure.memory)]


def memory_blocks(memory: MemoryDiagnosis) -> Iterator[Block]:
    moment = "at the failure" if memory.is_at_failure else "at the peak"

    def numbers(count: int) -> list[str]:
        return [size(count), percent(count / (memory.held_bytes or 1))]

    if memory.timeline:
        yield Charts(partial(timeline_chart, memory.timeline, "Memory over time"))
    categories = sorted(memory.by_category.items(), key=lambda each: -each[1])
    rows = [[CATEGORIES[name], *numbers(count)] for name, count in categories if count]
    yield Table("categories", [f"category, {moment}"], ["held", "share"], rows)

    def sites_table(heading: str, sites: list[Site], no_line_bytes: int) -> Table:
        sites = [x for x in sites[:_PAGE_ROWS] if x.bytes >= _MIN_SHARE * memory.held_bytes]
        rows = [[place(x), x.function, CATEGORIES[x.category], *numbers(x.bytes)] for x in sites]
        if rows and no_line_bytes:
            rows.append(["no line", "", "", *numbers(no_line_bytes)])
        minor = range(TERMINAL_ROWS, len(sites))
        return Table("sites", [heading, "function", "mostly"], ["held", "share"], rows, minor)

    yield sites_table(f"line, {moment}", memory.top_sites, memory.no_line_bytes)
    if sum(site.bytes for site in memory.library_sites) > _LIBRARY_SHARE * memory.held_bytes:
        yield sites_table("of that, inside libraries", memory.library_sites, 0)
    yield Lines([*_facts(memory, moment), *memory.notes], "quiet")


def saving_blocks(memory: MemoryDiagnosis) -> list[Block]:
    """What to change, as far as the snapshot alone can tell."""
    lines = [_saving_line(saving, memory.is_at_failure) for saving in memory.savings]
    if not lines:
        if not memory.is_at_failure:
            return []
        return [Lines(["No usual change would save much. Start from the lines above."])]
    if memory.is_at_failure:
        heading = "What may make it fit, cheapest first:"
        caveat = "The step had not reached its peak when it failed, so each may need more."
    else:
        heading = "What would lower this peak, cheapest first:"
        caveat = (
            "These are estimates for this moment. Another part of the step may then peak higher."
        )
    return [Lines([heading, *lines, caveat])]


def _saving_line(saving: Saving, has_failed: bool) -> str:
    left = f"{'needs at least' if has_failed else 'leaves about'} {size(saving.bytes_left)}"
    if saving.may_fit is False:
        left += ", which is still too much"
    cost = f"{saving.time_ratio:.2f}x the time" if saving.time_ratio else saving.cost
    return f"  - {saving.change}: {left}. Cost: {cost}."


def _facts(memory: MemoryDiagnosis, moment: str) -> Iterator[str]:
    if memory.peak_bytes > memory.held_bytes:
        yield f"The peak was at another time, with {size(memory.peak_bytes)}."
    if free := memory.fragmentation:
        line = (
            f"Fragmentation: {size(free.free_bytes)} of the {size(free.reserved_bytes)} reserved "
            f"{moment} were free ({percent(free.free_bytes / (free.reserved_bytes or 1))})"
        )
        if free.largest_free_bytes is not None:
            line += f", and the largest free block had {size(free.largest_free_bytes)}"
        yield f"{line}."
    if growth := memory.growth:
        change = f"{size(round(growth.bytes_per_step))} a step"
        change = change if growth.bytes_per_step >= 1 else "none"
        yield f"Growth: {change}, over {counted(growth.steps, 'step')}."
    elif memory.allocations:
        yield "Growth: unknown, since fewer than three steps can be told apart."


def _devices_table(memory: MemoryDiagnosis) -> Table:
    devices = sorted(memory.devices, key=lambda each: (not each.ran_out, -each.peak_bytes))
    rows = []
    for each in devices if len(devices) > 1 else []:
        is_shown = (each.file, each.device) == (memory.file, memory.device)
        remarks = {"ran out": each.ran_out, "shown below": is_shown}
        remark = ", ".join(text for text, is_so in remarks.items() if is_so)
        rows.append([each.file, each.device, remark, size(each.peak_bytes)])
    minor = range(TERMINAL_ROWS, len(rows))
    return Table("devices", ["snapshot", "device", ""], ["peak"], rows, minor)


def timeline_chart(usage: Usage, title: str) -> Iterator[Chart]:
    def series(name: str, counts: list[int], **style: object) -> dict[str, object]:
        mib = [round(count / 2**20, 3) for count in counts]
        return {"name": name, "x": usage.x, "y": mib, **style}

    data = [
        series(CATEGORIES[name], counts, stackgroup="all", mode="none", line={"shape": "hv"})
        for name, counts in usage.bytes.items()
    ]
    if usage.reserved_bytes:
        line = {"shape": "hv", "dash": "dot", "color": "#888"}
        data.append(series("reserved", usage.reserved_bytes, mode="lines", line=line))
    yield full_width(chart(title, usage.unit, "MiB", data), showlegend=True)
