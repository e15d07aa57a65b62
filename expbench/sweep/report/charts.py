"""The charts of a sweep, which depend on the keys that were swept, and the charts of one job."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from expbench.compare.ranking import Ranking
from expbench.compare.revisions import History
from expbench.compare.work import rate, time_ratio
from expbench.diagnose.charts import diagnosis_charts
from expbench.report.plots import (
    FASTER,
    SLOWER,
    Chart,
    Point,
    bars,
    chart,
    line,
    log_axis,
    title_with_count,
)
from expbench.results.collection import label, setting, varying_keys
from expbench.results.schema import Collective, Result
from expbench.sweep.report.wording import describe_revision

_MAX_BARS, _MAX_LINES, _MAX_STEPS = 16, 8, 300
_LABEL_WIDTH = 36
_IDEAL = {"line": {"dash": "dot", "color": "#888"}}
_CHANGE_MARKERS = {
    "slower": {"symbol": "triangle-down", "color": SLOWER, "size": 14},
    "faster": {"symbol": "triangle-up", "color": FASTER, "size": 14},
}


def sweep_charts(ranking: Ranking) -> Iterator[Chart]:
    jobs, keys = ranking.jobs, varying_keys(ranking.jobs)
    if len(jobs) < 2:
        return
    unit, speed = ranking.speed_unit, ranking.speed
    points = [
        _with_error(_short_label(job, keys), speed(job), job, keys) for job in jobs[:_MAX_BARS]
    ]
    title = f"Throughput, by {_without_group_prefix(', '.join(keys))}"
    yield bars(title_with_count(title, len(jobs), _MAX_BARS), unit, points)
    yield from _against_the_best(ranking, keys)
    yield from _scaling(ranking, keys)
    yield from _buckets(jobs, keys)
    yield from _compilers(jobs, keys)
    with_memory = [(job, peak / 2**20) for job in jobs if (peak := job.memory.peak_bytes)]
    if points := [_with_error(mib, speed(job), job, keys) for job, mib in with_memory]:
        # Labels with the settings would overlap, so they give the job, as the first chart does.
        names = [f"job {job.name}" for job, _ in with_memory[:_MAX_BARS]]
        sides = ["bottom center" if n % 2 else "top center" for n in range(len(names))]
        style = {"text": names, "textposition": sides, "cliponaxis": False}
        dots = [line("", points[:_MAX_BARS], "markers+text", **style)]
        title = title_with_count("Memory against throughput", len(points), _MAX_BARS)
        yield chart(title, "peak MiB per rank", unit, dots, rangemode="tozero")


def _against_the_best(ranking: Ranking, keys: Sequence[str]) -> Iterator[Chart]:
    """The intervals that the conclusion rests on. A job's own also holds the machine's drift."""
    points = []
    for job in ranking.jobs[1:_MAX_BARS]:
        if (ratio := ranking.lead_over(job)).interval:
            extra, low, high = (100 * (each - 1) for each in (ratio.value, *ratio.interval))
            points.append(Point(_short_label(job, keys), extra, low, high, label(job, keys)))
    if points:
        title = f"Extra time over job {ranking.best.name}, with the lead's own interval"
        title = title_with_count(title, len(ranking.jobs) - 1, _MAX_BARS - 1)
        yield bars(title, f"% more time for a {ranking.unit}", points, rangemode="tozero")


def history_chart(history: History) -> Chart:
    """Throughput at each revision, with a mark wherever it changed significantly."""
    points = {
        id(job): _with_error(str(job.job.revision)[:8], rate(job, history.unit), job, ["revision"])
        for job in history.jobs
    }
    lines = [line("throughput", list(points.values()))]
    for verdict, marker in _CHANGE_MARKERS.items():
        if changes := [change for change in history.changes if change.verdict == verdict]:
            after = [change.after for change in changes]
            marked = [Point(*points[id(job)][:2], note=describe_revision(job)) for job in after]
            texts = [f"{each.ratio.value - 1:+.0%} time" for each in changes]
            style = {"marker": marker, "text": texts, "textposition": "bottom center"}
            lines.append(line(verdict, marked, "markers+text", cliponaxis=False, **style))
    title = "Throughput over revisions" + (f", with {history.name}" if history.name else "")
    return chart(title, "revision, oldest first", f"{history.unit}s/s", lines, type="category")


def bandwidth_charts(results: Sequence[Result]) -> Iterator[Chart]:
    keys = varying_keys(results)
    for op in dict.fromkeys(row.op for result in results for row in result.collectives):
        lines = []
        for result in results[:_MAX_LINES]:
            if points := [_bandwidth(row) for row in result.collectives if row.op == op]:
                lines.append(line(label(result, keys), points))
        title = title_with_count(
            f"{op} (bars span the launches)", len(results), _MAX_LINES, "first"
        )
        yield chart(
            title, "message bytes", "bus bandwidth, GB/s", lines, type="log", exponentformat="SI"
        )


def job_charts(result: Result) -> Iterator[Chart]:
    if result.launches:
        lines = [
            {"name": f"launch {number}", "mode": "lines", **_downsampled(launch.step_ms)}
            for number, launch in enumerate(result.launches[:_MAX_LINES], start=1)
        ]
        title = "Step time over steps, for each launch"
        title = title_with_count(title, len(result.launches), _MAX_LINES, "first")
        yield chart(title, "timed step", "ms", lines)
    if result.diagnosis:
        yield from diagnosis_charts(result.diagnosis)
    if timeline := result.memory.timeline:
        areas = [
            {
                "name": name.replace("_", " "),
                "x": timeline.time_ms,
                "y": [round(count / 2**20, 3) for count in counts],
                "stackgroup": "all",
                "mode": "none",
            }
            for name, counts in timeline.bytes.items()
        ]
        yield chart("Memory over a step", "ms", "MiB", areas)


def _bandwidth(row: Collective) -> Point:
    gb_s, times = row.busbw_gb_s or row.algbw_gb_s, row.launches_us
    return Point(row.bytes, gb_s, gb_s * row.time_us / max(times), gb_s * row.time_us / min(times))


def _scaling(ranking: Ranking, keys: Sequence[str]) -> Iterator[Chart]:
    speed = ranking.speed
    groups = _groups_along(ranking.jobs, keys, "world_size", _world_size)
    speeds, efficiencies, sizes = [], [], set[int]()
    for name, members in groups[:_MAX_LINES]:
        counts = [_world_size(job) for job in members]
        each = speed(members[0]) / counts[0]
        pairs = list(zip(counts, members, strict=True))
        speeds.append(line(name, [_with_error(n, speed(job), job, keys) for n, job in pairs]))
        shares = [_with_error(n, 100 * speed(job) / n / each, job, keys) for n, job in pairs]
        efficiencies.append(line(name, shares))
        sizes.update(counts)
    if groups:
        best = max(speed(m[0]) / _world_size(m[0]) for _, m in groups[:_MAX_LINES])
        ends, ticks = (min(sizes), max(sizes)), sorted(sizes)
        speeds.append(line("ideal", [Point(n, best * n) for n in ends], "lines", **_IDEAL))
        efficiencies.append(line("ideal", [Point(n, 100) for n in ends], "lines", **_IDEAL))
        title = title_with_count("Throughput against world size", len(groups), _MAX_LINES)
        yield chart(title, "ranks", ranking.speed_unit, speeds, tickvals=ticks)
        title = title_with_count("Scaling efficiency", len(groups), _MAX_LINES)
        yield chart(title, "ranks", "% of ideal", efficiencies, **log_axis(sizes))


def _buckets(jobs: Sequence[Result], keys: Sequence[str]) -> Iterator[Chart]:
    def cap(result: Result) -> float:
        return result.job.parallelism.bucket_cap_mb or 0

    capped = list(filter(cap, jobs))
    if groups := _groups_along(capped, keys, "parallelism.bucket_cap_mb", cap):
        lines = [
            line(name, [_with_error(cap(job), _step_ms(job), job, keys) for job in members])
            for name, members in groups[:_MAX_LINES]
        ]
        title = title_with_count("Step time against bucket size", len(groups), _MAX_LINES)
        yield chart(title, "bucket cap, MiB", "step ms", lines, **log_axis(map(cap, capped)))


def _compilers(jobs: Sequence[Result], keys: Sequence[str]) -> Iterator[Chart]:
    others = [key for key in keys if not key.startswith("compiler")]
    eager = {label(each, others): each for each in jobs if not each.job.compiler.backend}
    speedups, times, paybacks = [], [], []
    compiled = [job for job in jobs if job.compile.cold_s]
    titled = partial(title_with_count, count=len(compiled), shown=_MAX_BARS)
    for job in compiled[:_MAX_BARS]:
        name, note, cold_s = _short_label(job, keys), label(job, keys), job.compile.cold_s or 0
        times.append(Point(name, cold_s, note=note))
        if (base := eager.get(label(job, others))) and (ratio := time_ratio(job, base)):
            low, high = ratio.interval or (None, None)
            speedups.append(Point(name, ratio.value, low, high, note))
            if (saved_ms := _step_ms(base) - _step_ms(job)) > 0:
                paybacks.append(Point(name, math.ceil(1000 * cold_s / saved_ms), note=note))
            else:
                paybacks.append(Point(f"{name}: never", 0, note=note))
    if speedups:
        yield bars(titled("Speed-up over eager"), "times", speedups)
        yield bars(titled("Steps to pay back compiling"), "steps", paybacks)
    if times:
        yield bars(titled("Cold compile time"), "s", times)


def _groups_along(
    jobs: Sequence[Result], keys: Sequence[str], along: str, position: Callable[[Result], float]
) -> list[tuple[str, list[Result]]]:
    """Groups of jobs that differ only in the key `along`. The best job's group comes first."""
    if along not in keys:
        return []
    others = [key for key in keys if key != along]
    groups: dict[str, list[Result]] = {}
    for job in jobs:
        groups.setdefault(_without_group_prefix(label(job, others)), []).append(job)
    return [
        (name, sorted(members, key=position))
        for name, members in groups.items()
        if len(members) > 1
    ]


def _with_error(x: float | str, y: float, job: Result, keys: Sequence[str]) -> Point:
    note = f"job {job.name}: {label(job, keys)}"
    if (share := job.step_ms.relative_error if job.step_ms else None) is None:
        return Point(x, y, note=note)
    return Point(x, y, max(0, y * (1 - share)), y * (1 + share), note)


def _world_size(result: Result) -> int:
    return result.job.dims.world_size


def _step_ms(job: Result) -> float:
    assert job.step_ms is not None
    return job.step_ms.mean


def _short_label(job: Result, keys: Sequence[str]) -> str:
    text = f"{job.name}: {', '.join(setting(job, key) for key in keys)}"
    return text if len(text) <= _LABEL_WIDTH else text[: _LABEL_WIDTH - 1] + "…"


def _without_group_prefix(text: str) -> str:
    return re.sub(r"(?<!\S)(parallelism|train|cluster)\.", "", text)


def _downsampled(times: Sequence[float]) -> dict[str, object]:
    """Downsample to the slowest step of each window, so that no spike is lost."""
    stride = math.ceil(len(times) / _MAX_STEPS)
    peaks = [round(max(times[at : at + stride]), 3) for at in range(0, len(times), stride)]
    return {"x0": 1, "dx": stride, "y": peaks}
