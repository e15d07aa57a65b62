"""The charts of a diagnosis: the parts of a step, its timeline, and the roofline."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby

from expbench.report.plots import Chart, Point, Series, bar_chart, chart, full_width, line
from expbench.results.diagnosis import (
    PART_LETTERS,
    PARTS,
    Diagnosis,
    RankBreakdown,
    RooflinePoint,
    Timeline,
)

_MAX_RANKS, _LEGEND_ROWS = 32, 2
# Similar calls are neighbours both in the table and in the chart.
_LABEL_SIDES = ("bottom center", "top center", "middle right", "middle left")
_SEGMENT = "%{customdata:.3~r} ms long, from %{base:.4~r} ms"
_LOG_AXIS = {"type": "log", "tickformat": "~g"}  # or 0.08 is labelled 8
_COLLECTIVE = "a collective runs"
# Compute is blue or green, communication orange, data red, and idle time grey or purple.
_COLOURS = {
    "data": "#c2352b",
    "matmul": "#0072b2",
    "attention": "#009e73",
    "other_kernels": "#56b4e9",
    "optimizer": "#999933",
    "copies": "#44aa99",
    "fsdp": "#332288",
    "exposed_communication": "#e69f00",
    "waiting_for_rank": "#f0e442",
    "idle_fsdp": "#8e6bbf",
    "idle_dtensor": "#c5b0d5",
    "idle_synchronization": "#cc79a7",
    "idle_allocator": "#8c564b",
    "idle_garbage_collection": "#c49c94",
    "idle_compilation": "#882255",
    "idle_between_kernels": "#6b6b6b",
    "idle_host": "#b4b4b4",
    _COLLECTIVE: "#d55e00",
}


def shown_rank(diagnosis: Diagnosis) -> RankBreakdown:
    """The rank whose operators and modules are shown: the straggler, if there is one."""
    ranks = diagnosis.ranks
    summarized = next((rank for rank in ranks if rank.parts_ms), ranks[0])
    return next((rank for rank in ranks if rank.rank == diagnosis.straggler), summarized)


def describe_inputs(point: RooflinePoint) -> str:
    """Attention's third input is left out: its value is as long as its key."""
    return f"{point.dtype} " + ", ".join("x".join(map(str, shape)) for shape in point.shapes[:2])


def diagnosis_charts(diagnosis: Diagnosis) -> Iterator[Chart]:
    ranks = diagnosis.ranks[:_MAX_RANKS]
    which = f", on the first {_MAX_RANKS} ranks" if len(diagnosis.ranks) > _MAX_RANKS else ""
    parts = {f"rank {x.rank}": x.parts_ms for x in ranks if x.parts_ms}
    yield parts_chart(f"Where a traced step goes{which}", parts)
    if diagnosis.summary and (slow := diagnosis.slow_step):
        steps = {"usual step": diagnosis.summary.parts_ms, "slow step": slow.summary.parts_ms}
        yield parts_chart(f"The slow step that recurs, one in {slow.every:.0f}", steps)
    if timelines := {rank.rank: rank.timeline for rank in ranks if rank.timeline}:
        yield _timeline(timelines, which)
    rank = shown_rank(diagnosis)
    if any(point.bytes for point in rank.roofline):
        yield _roofline(rank)


def parts_chart(title: str, parts_ms: Mapping[str, Mapping[str, float]]) -> Chart:
    """A stacked bar for each entry of `parts_ms`."""
    rows = list(parts_ms.values())
    names = dict.fromkeys(
        part for row in rows for part, ms in row.items() if ms > sum(row.values()) / 1000
    )
    stacks = [
        _bars(part, y=list(parts_ms), x=[round(row.get(part, 0), 4) for row in rows])
        for part in names
    ]
    return full_width(bar_chart(title, "ms", stacks, len(rows) + _LEGEND_ROWS))


def _timeline(timelines: Mapping[int, Timeline], which: str) -> Chart:
    parts = {letter: part for part, letter in PART_LETTERS.items()}
    runs: dict[str, list[tuple[str, float, float]]] = defaultdict(list)
    lanes = []
    for rank, timeline in timelines.items():
        unit_ms = timeline.span_us / 1000 / len(timeline.parts)
        for lane, letters, names in (
            (f"rank {rank}", timeline.parts, parts),
            (f"rank {rank}, network", timeline.communicating, {"x": _COLLECTIVE}),
        ):
            if names.keys() & set(letters):
                lanes.append(lane)
            start = 0
            for letter, run in groupby(letters):
                length = len(list(run))
                if letter in names:
                    runs[names[letter]].append(
                        (lane, round(start * unit_ms, 4), round(length * unit_ms, 4))
                    )
                start += length
    series = []
    for part in _COLOURS:
        if part in runs:
            on_lanes, starts, lengths = zip(*runs[part], strict=True)
            # By default, plotly's tooltip gives a bar's end.
            tooltip = {"customdata": lengths, "hovertemplate": _SEGMENT}
            series.append(_bars(part, y=on_lanes, base=starts, x=lengths, **tooltip))
    title = f"Timeline of the median step, {timeline.step}{which}"
    unit = "ms since each rank began the step"
    figure = bar_chart(title, unit, series, len(lanes) + _LEGEND_ROWS)
    figure["layout"]["yaxis"]["categoryarray"] = lanes
    return full_width(figure, barmode="overlay")


def _bars(part: str, **columns: object) -> Series:
    marker = {"color": _COLOURS.get(part), "line": {"width": 0}}
    return {"name": PARTS.get(part, part), "marker": marker, **columns}


def _roofline(rank: RankBreakdown) -> Chart:
    numbered = [(number, x) for number, x in enumerate(rank.roofline, start=1) if x.bytes]
    points = [
        Point(x.flops / x.bytes, x.tflops, note=f"{number}: {x.operator}, {describe_inputs(x)}")
        for number, x in numbered
    ]
    sides = [_LABEL_SIDES[number % len(_LABEL_SIDES)] for number, _ in numbered]
    labels = {"text": [str(number) for number, _ in numbered], "textposition": sides}
    series = [line("calls", points, "markers+text", cliponaxis=False, **labels)]
    intensities = [float(point.x) for point in points]
    for dtype, point in {x.dtype: x for _, x in numbered if x.bound}.items():
        roof = _roof(point, min(intensities) / 2, 2 * max(intensities))
        series.append(line(f"peak in {dtype}", roof, "lines"))
    title = f"Roofline of rank {rank.rank}, numbered as in its table; hover where points crowd"
    if len(series) == 1:
        title += " (this device's peaks are not known)"
    figure = chart(title, "FLOP per byte", "TFLOP/s", series, **_LOG_AXIS)
    figure["layout"]["yaxis"] |= _LOG_AXIS
    return full_width(figure, height=400)


def _roof(point: RooflinePoint, low: float, high: float) -> list[Point]:
    assert point.peak_tflops and point.peak_gb_s
    ridge = 1000 * point.peak_tflops / point.peak_gb_s
    corners = (min(low, ridge / 2), ridge, max(high, 2 * ridge))
    return [Point(x, min(point.peak_tflops, x * point.peak_gb_s / 1000)) for x in corners]
