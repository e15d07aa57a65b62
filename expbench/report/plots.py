"""Charts as plain data for plotly.js. Plotly's Python classes are too slow for 1,000 jobs."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

Chart = dict[str, Any]
Series = dict[str, Any]
_BAR_PIXELS = 24
SLOWER, FASTER = "#d55e00", "#009e73"


class Point(NamedTuple):
    x: float | str
    y: float
    low: float | None = None
    high: float | None = None
    note: str = ""


def chart(title: str, x_title: str, y_title: str, data: Iterable[Series], **x_axis: Any) -> Chart:
    layout = {
        "xaxis": {"title": {"text": x_title}, **x_axis},
        "yaxis": {"title": {"text": y_title}, "rangemode": "tozero"},
    }
    return {"title": title, "data": list(data), "layout": layout}


def line(name: str, points: Sequence[Point], mode: str = "lines+markers", **style: Any) -> Series:
    xs, ys, *_, notes = zip(*points, strict=True)
    series = {"name": name, "x": xs, "y": ys, "mode": mode, **style}
    return series | {"hovertext": notes, "error_y": _error_bars(points)}


def bars(
    title: str, unit: str, points: Sequence[Point], rangemode: str = "nonnegative", **style: Any
) -> Chart:
    """A bar for each point, whose x is its label."""
    labels, values, *_, notes = zip(*points, strict=True)
    series = {"x": values, "y": labels, "hovertext": notes, "error_x": _error_bars(points)}
    return bar_chart(title, unit, [series | style], len(points), rangemode=rangemode)


def bar_chart(title: str, unit: str, data: Iterable[Series], rows: int, **x_axis: Any) -> Chart:
    """Horizontal bars, ordered from the top down. Several series are stacked."""
    horizontal = ({"type": "bar", "orientation": "h", **series} for series in data)
    figure = chart(title, unit, "", horizontal, **x_axis)
    figure["layout"]["yaxis"] = {"type": "category", "autorange": "reversed", "ticksuffix": " "}
    figure["layout"]["height"] = max(180, 110 + _BAR_PIXELS * rows)
    return figure


def title_with_count(title: str, count: int, shown: int, which: str = "best") -> str:
    """Says so if a chart leaves something out."""
    return title if count <= shown else f"{title}: the {which} {shown} of {count:,}"


def full_width(figure: Chart, **layout: Any) -> Chart:
    figure["layout"].update(layout)
    return figure | {"is_wide": True}


def log_axis(values: Iterable[float]) -> dict[str, Any]:
    """A logarithmic axis with a tick at each value."""
    ticks = sorted(set(values))
    return {"type": "log", "tickvals": ticks, "ticktext": [f"{tick:g}" for tick in ticks]}


def _error_bars(points: Sequence[Point]) -> dict[str, Any]:
    return {
        "visible": any(point.high is not None for point in points),
        "symmetric": False,
        "array": [point.high and max(0, point.high - point.y) for point in points],
        "arrayminus": [None if p.low is None else max(0, p.y - p.low) for p in points],
        "thickness": 1.2,
        "width": 3,
    }
