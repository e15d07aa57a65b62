"""The charts of `expbench predict --html`.

A predicted point is hollow and its line dashed. A measured point is a solid black diamond.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from expbench.report.plots import (
    Chart,
    Point,
    Series,
    bar_chart,
    chart,
    full_width,
    line,
    log_axis,
    title_with_count,
)
from expbench.results.prediction import BREAKDOWN, Prediction
from expbench.results.schema import Result
from expbench.sweep.report.wording import describe_job

_MAX_LINES, _MAX_BARS = 16, 32
_HATCHED = {"pattern": {"shape": "/", "solidity": 0.7}}
_OUTLINE = {"color": "#fff", "width": 1}  # for a dark page
_MEASURED = {"symbol": "diamond", "size": 12, "color": "#000", "line": _OUTLINE}


def label(job: Prediction, keys: Sequence[str]) -> str:
    return " ".join(f"{key}={job.overrides.get(key, '')}" for key in keys)


def prediction_charts(
    predictions: Sequence[Prediction], keys: Sequence[str], anchors: Sequence[Result]
) -> Iterator[Chart]:
    if not (jobs := [job for job in predictions if job.step_ms]):
        return
    rate = "tokens_per_s" if all(job.tokens_per_s for job in jobs) else "samples_per_s"
    groups = defaultdict(list)
    for job in sorted(jobs, key=lambda each: each.world_size or 0):
        groups[label(job, [key for key in keys if key != "world_size"])].append(job)
    shown = list(groups.items())[:_MAX_LINES]
    suffix = f" (the first {_MAX_LINES} of {len(groups)})" if len(groups) > _MAX_LINES else ""

    sizes = {job.world_size or 0 for job in jobs} | {each.job.processes for each in anchors}
    if len(sizes) > 1:
        lines = [
            _predicted(name, own, [_scaling_point(job, rate, keys) for job in own], "lines+markers")
            for name, own in shown
        ]
        measured = [
            Point(x.job.processes, speed / x.job.processes, note=describe_job(x))
            for x in anchors
            if (speed := getattr(x.throughput, rate))
        ]
        unit = f"{rate.removesuffix('_per_s')}/s per rank"
        series = [*lines, *_measured(measured)]
        scaling = chart(f"Scaling{suffix}", "ranks", unit, series, **log_axis(sizes))
        yield full_width(scaling, showlegend=True)

    dots = [
        _predicted(name, own, [_memory_point(job, keys) for job in own], "markers")
        for name, own in shown
    ]
    measured = [
        Point(x.memory.peak_bytes / 2**30, x.step_ms.mean, note=describe_job(x))
        for x in anchors
        if x.memory.peak_bytes and x.step_ms
    ]
    series = [*dots, *_measured(measured)]
    title = f"Time against memory{suffix}"
    memory = chart(title, "peak GiB per rank", "step, ms", series, rangemode="tozero")
    yield full_width(memory, showlegend=True)
    yield _breakdown(jobs, keys)


def _predicted(name: str, jobs: Sequence[Prediction], points: Sequence[Point], mode: str) -> Series:
    marker = {"symbol": ["circle-open" if job.fits else "x-open" for job in jobs], "size": 10}
    return line(f"predicted {name}".strip(), points, mode, marker=marker, line={"dash": "dash"})


def _measured(points: Sequence[Point]) -> list[Series]:
    return [line("measured", points, "markers", marker=_MEASURED)] if points else []


def _scaling_point(job: Prediction, rate: str, keys: Sequence[str]) -> Point:
    assert job.world_size and job.step_ms and job.step_ms_range
    speed = getattr(job, rate) / job.world_size
    high, low = (speed * job.step_ms / ms for ms in job.step_ms_range)
    return Point(job.world_size, speed, low, high, label(job, keys))


def _memory_point(job: Prediction, keys: Sequence[str]) -> Point:
    assert job.peak_bytes is not None and job.step_ms and job.step_ms_range
    return Point(job.peak_bytes / 2**30, job.step_ms, *job.step_ms_range, label(job, keys))


def _breakdown(jobs: Sequence[Prediction], keys: Sequence[str]) -> Chart:
    title = title_with_count("Where the predicted step goes", len(jobs), _MAX_BARS, "first")
    jobs = jobs[:_MAX_BARS]
    names = [" ".join(job.overrides.get(key, "") for key in keys) for job in jobs]
    bars = []
    for part in BREAKDOWN:
        times = [(job.breakdown_ms or {})[part] for job in jobs]
        bars.append({"name": part.replace("_", " "), "x": times, "y": names, "marker": _HATCHED})
    return full_width(bar_chart(title, "ms", bars, len(jobs)))
