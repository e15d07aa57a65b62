"""The charts of a sweep, which follow the keys that it swept, and those of one job."""

import math
import re
from collections.abc import Iterator, Sequence

from expbench.analysis.ranking import Contest, speed, speed_ratio
from expbench.analysis.statistics import relative_error
from expbench.report.plots import Chart, Point, bars, chart, line, powers, sideways
from expbench.results.collection import label, setting, varying_keys
from expbench.results.schema import Collective, Result

_MAX_BARS, _MAX_LINES, _MAX_STEPS = 16, 8, 300
_LABEL_WIDTH = 36
_IDEAL = {"line": {"dash": "dot", "color": "#888"}}


def sweep_charts(contest: Contest) -> Iterator[Chart]:
    jobs, keys = contest.jobs, varying_keys(contest.jobs)
    if len(jobs) < 2:
        return
    points = [_with_error(_short(job, keys), speed(job), job, keys) for job in jobs[:_MAX_BARS]]
    yield bars(
        _titled(f"Throughput, by {_brief(', '.join(keys))}", len(jobs), _MAX_BARS),
        "samples/s",
        points,
    )
    yield from _scaling(jobs, keys)
    yield from _buckets(jobs, keys)
    yield from _compilers(jobs, keys)
    weighed = [(job, peak / 2**20) for job in jobs if (peak := job.memory.peak_bytes)]
    if points := [_with_error(mib, speed(job), job, keys) for job, mib in weighed]:
        dots = [line("", points, mode="markers")]
        yield chart(
            "Memory against throughput", "peak MiB a rank", "samples/s", dots, rangemode="tozero"
        )


def bandwidth_charts(results: Sequence[Result]) -> Iterator[Chart]:
    keys = varying_keys(results)
    for op in dict.fromkeys(row.op for result in results for row in result.collectives):
        lines = []
        for result in results[:_MAX_LINES]:
            points = [_bandwidth(row) for row in result.collectives if row.op == op]
            lines += [line(label(result, keys), points)] if points else []
        title = _titled(f"{op} (bars span the launches)", len(results), _MAX_LINES, "first")
        yield chart(
            title, "message bytes", "bus bandwidth, GB/s", lines, type="log", exponentformat="SI"
        )


def job_charts(result: Result) -> Iterator[Chart]:
    if result.launches:
        lines = [
            {"name": f"launch {number}", "mode": "lines", **_thinned(launch.step_ms)}
            for number, launch in enumerate(result.launches[:_MAX_LINES], start=1)
        ]
        yield chart("Step time over steps", "timed step", "ms", lines)
    if result.diagnosis:
        ranks = result.diagnosis.ranks
        parts = {"compute": "compute", "exposed_comm": "exposed communication", "idle": "idle"}
        parts |= {"copy": "copies"} if any(rank.copy_us for rank in ranks) else {}
        stacks = [
            {
                "type": "bar",
                "orientation": "h",
                "name": name,
                "y": [f"rank {rank.rank}" for rank in ranks],
                "x": [getattr(r, f"{part}_us") / 1000 / max(1, len(r.steps)) for r in ranks],
            }
            for part, name in parts.items()
        ]
        yield sideways(chart("Where a traced step goes", "ms", "", stacks), len(ranks) + 2)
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
    rate, times = row.busbw_gb_s or row.algbw_gb_s, row.launches_us
    return Point(row.bytes, rate, rate * row.time_us / max(times), rate * row.time_us / min(times))


def _scaling(jobs: Sequence[Result], keys: Sequence[str]) -> Iterator[Chart]:
    families = _families(jobs, keys, "world_size")
    speeds, efficiencies, sizes = [], [], set[int]()
    for name, members in families[:_MAX_LINES]:
        counts = [job.config["world_size"] for job in members]
        each = speed(members[0]) / counts[0]
        pairs = list(zip(counts, members, strict=True))
        speeds.append(line(name, [_with_error(n, speed(job), job, keys) for n, job in pairs]))
        shares = [_with_error(n, 100 * speed(job) / n / each, job, keys) for n, job in pairs]
        efficiencies.append(line(name, shares))
        sizes.update(counts)
    if families:
        best = max(speed(m[0]) / m[0].config["world_size"] for _, m in families[:_MAX_LINES])
        ends, ticks = (min(sizes), max(sizes)), sorted(sizes)
        speeds.append(line("ideal", [Point(n, best * n) for n in ends], "lines", **_IDEAL))
        efficiencies.append(line("ideal", [Point(n, 100) for n in ends], "lines", **_IDEAL))
        title = _titled("Throughput against world size", len(families), _MAX_LINES)
        yield chart(title, "ranks", "samples/s", speeds, tickvals=ticks)
        yield chart("Scaling efficiency", "ranks", "% of ideal", efficiencies, **powers(sizes))


def _buckets(jobs: Sequence[Result], keys: Sequence[str]) -> Iterator[Chart]:
    def cap(job: Result) -> float:
        return job.config["parallelism"]["bucket_cap_mb"]

    capped = list(filter(cap, jobs))
    if families := _families(capped, keys, "parallelism.bucket_cap_mb"):
        lines = [
            line(name, [_with_error(cap(job), _step_ms(job), job, keys) for job in members])
            for name, members in families[:_MAX_LINES]
        ]
        title = _titled("Step time against bucket size", len(families), _MAX_LINES)
        yield chart(title, "bucket cap, MiB", "step ms", lines, **powers(map(cap, capped)))


def _compilers(jobs: Sequence[Result], keys: Sequence[str]) -> Iterator[Chart]:
    others = [key for key in keys if not key.startswith("compiler")]
    eager = {label(job, others): job for job in jobs if not job.config["compiler"]["backend"]}
    gains, times, paybacks = [], [], []
    for job in [job for job in jobs if job.compile.cold_s][:_MAX_BARS]:
        name, note, cold_s = _short(job, keys), label(job, keys), job.compile.cold_s or 0
        times.append(Point(name, cold_s, note=note))
        if base := eager.get(label(job, others)):
            low, high = speed_ratio(base, job).interval or (None, None)
            gains.append(Point(name, speed(job) / speed(base), low, high, note))
            if (saved_ms := _step_ms(base) - _step_ms(job)) > 0:
                paybacks.append(Point(name, math.ceil(1000 * cold_s / saved_ms), note=note))
            else:
                paybacks.append(Point(f"{name}: never", 0, note=note))
    if gains:
        yield bars("Speed-up over eager", "times", gains)
        yield bars("Steps to pay back compiling", "steps", paybacks)
    if times:
        yield bars("Cold compile time", "s", times)


def _families(
    jobs: Sequence[Result], keys: Sequence[str], along: str
) -> list[tuple[str, list[Result]]]:
    """Jobs that differ in that key alone, in its order; the family of the best job first."""

    def position(job: Result) -> float:
        group, _, name = along.rpartition(".")
        return (job.config[group] if group else job.config)[name]

    families: dict[str, list[Result]] = {}
    for job in jobs if along in keys else ():
        families.setdefault(_brief(label(job, [key for key in keys if key != along])), []).append(
            job
        )
    return [(name, sorted(kin, key=position)) for name, kin in families.items() if len(kin) > 1]


def _with_error(x: float | str, y: float, job: Result, keys: Sequence[str]) -> Point:
    note = f"job {job.name}: {label(job, keys)}"
    if (share := relative_error(job.step_ms) if job.step_ms else None) is None:
        return Point(x, y, note=note)
    return Point(x, y, max(0, y * (1 - share)), y * (1 + share), note)


def _step_ms(job: Result) -> float:
    assert job.step_ms is not None
    return job.step_ms.median


def _short(job: Result, keys: Sequence[str]) -> str:
    text = f"{job.name}: {', '.join(setting(job, key) for key in keys)}"
    return text if len(text) <= _LABEL_WIDTH else text[: _LABEL_WIDTH - 1] + "…"


def _brief(text: str) -> str:
    return re.sub(r"(?<!\S)(parallelism|train|cluster)\.", "", text)


def _titled(title: str, count: int, shown: int, which: str = "best") -> str:
    return title if count <= shown else f"{title}: the {which} {shown} of {count}"


def _thinned(times: Sequence[float]) -> dict[str, object]:
    """Of each stretch the slowest step, so that no spike is lost."""
    stride = math.ceil(len(times) / _MAX_STEPS)
    peaks = [round(max(times[at : at + stride]), 3) for at in range(0, len(times), stride)]
    return {"x0": 1, "dx": stride, "y": peaks}
