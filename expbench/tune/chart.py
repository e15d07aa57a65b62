"""The chart of `expbench tune`: speed against memory. A predicted point is hollow."""

from collections import defaultdict

from expbench.report.plots import Chart, Point, chart, full_width, line
from expbench.tune.files import START
from expbench.tune.outcome import Tuning

_MARKERS = {
    "fits": {"symbol": "circle", "size": 9, "color": "#1f77b4"},
    "ruled out": {"symbol": "x", "size": 8, "color": "#888"},
    "starting set-up": {"symbol": "square", "size": 11, "color": "#ff7f0e"},
    "best": {"symbol": "star", "size": 16, "color": "#2ca02c"},
}


def speed_against_memory(tuning: Tuning) -> list[Chart]:
    """Empty if there is nothing to plot."""
    space, winner = tuning.space, tuning.winner
    if space.predicted_for:
        guesses = {n: x.prediction for n, x in enumerate(space.candidates) if x.prediction}
        figures = {n: (each.peak_bytes, each.speed) for n, each in guesses.items()}
        unit = "tokens/s" if any(each.tokens_per_s for each in guesses.values()) else "samples/s"
    else:
        standings = tuning.standings
        figures = {
            n: (x.result.memory.peak_bytes, x.gain or tuning.rate(x.result))
            for n, x in standings.items()
        }
        has_gains = any(each.gain for each in standings.values())
        unit = "speed over the starting set-up's" if has_gains else f"{tuning.unit}s/s"
    if not (plotted := {n: (peak, speed) for n, (peak, speed) in figures.items() if peak}):
        return []
    is_large = max(peak for peak, _ in plotted.values()) > 2**32
    scale, scale_name = (2**30, "GiB") if is_large else (2**20, "MiB")
    groups: dict[str, list[Point]] = defaultdict(list)
    for index, (peak, speed) in plotted.items():
        kind = "ruled out" if index in tuning.state.excluded else "fits"
        kind = {START: "starting set-up", winner: "best"}.get(index, kind)
        groups[kind].append(Point(peak / scale, speed, note=space.candidates[index].label))
    hollow = "-open" if space.predicted_for else ""
    series = [
        line(
            kind, groups[kind], "markers", marker=marker | {"symbol": f"{marker['symbol']}{hollow}"}
        )
        for kind, marker in _MARKERS.items()
        if kind in groups
    ]
    if limit := space.limit_bytes:
        top = 1.05 * max(speed for _, speed in plotted.values())
        ends = [Point(limit / scale, 0), Point(limit / scale, top)]
        series.append(line("tune.memory_gib", ends, "lines", line={"dash": "dot", "color": "#888"}))
    title = f"{'Predicted speed' if space.predicted_for else 'Speed'} against memory"
    figure = chart(title, f"peak {scale_name} per rank", unit, series, rangemode="tozero")
    return [full_width(figure, showlegend=True)]
