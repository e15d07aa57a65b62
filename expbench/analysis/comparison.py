"""Two runs, or two sweeps, side by side."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from expbench.analysis.ranking import workload_of
from expbench.analysis.ratio import Ratio, Verdict, launch_times
from expbench.config.errors import ConfigError
from expbench.config.keys import flatten
from expbench.results.collection import label, varying_keys
from expbench.results.diagnosis import Diagnosis
from expbench.results.schema import Result

# Chosen afresh by each run, or no part of the job.
_INCIDENTAL = ("train.steps", "train.log_every", "model.sizes", "wandb.", "nodes", "slurm_job")
_OPERATORS_SHOWN = 3

Differences = dict[str, tuple[Any, Any]]


@dataclass
class Pair:
    name: str
    a: str
    b: str
    ratio: float | None = None  # of B's time to A's; None unless both jobs are `ok`
    ci95: tuple[float, float] | None = None
    verdict: Verdict = "inconclusive"
    launches_needed: int | None = None
    statuses: tuple[str, str] = ("ok", "ok")
    config: Differences = field(default_factory=dict)
    environment: Differences = field(default_factory=dict)
    moved_ms: dict[str, float] | None = None  # B's less A's, in a traced step
    warnings: list[str] = field(default_factory=list)


@dataclass
class Comparison:
    pairs: list[Pair]
    margin: float
    only_in_a: list[str]
    only_in_b: list[str]
    warnings: list[str] = field(default_factory=list)


def compare(a: Sequence[Result], b: Sequence[Result], margin: float) -> Comparison:
    keys = list(dict.fromkeys([*varying_keys(a), *varying_keys(b)]))
    left, right = _by_configuration(a, keys), _by_configuration(b, keys)
    matches = [
        (name, left[name], right[name])
        for name in left
        if name in right and not left[name].status == right[name].status == "skipped"
    ]
    if not matches:
        raise ConfigError(
            f"No job has the same {', '.join(keys) or 'settings'} on both sides: "
            "compare two sweeps over the same values, or the folders of two jobs."
        )
    timed = [(name, x, y, list(_series(x, y))) for name, x, y in matches]
    count = sum(len(series) for *_, series in timed)
    pairs = []
    for name, x, y, series in timed:
        if not series:
            pairs.append(_pair(name, x, y))
        for part, times_a, times_b in series:
            pair, ratio = _pair(f"{name} {part}".strip(), x, y), Ratio(times_a, times_b, count)
            pair.ratio, pair.ci95, pair.verdict = ratio.value, ratio.interval, ratio.verdict(margin)
            if pair.verdict == "inconclusive":
                pair.launches_needed = ratio.launches_to_settle(margin)
            pairs.append(pair)
    only = [
        [name for name in one if name not in other] for one, other in ((left, right), (right, left))
    ]
    return Comparison(pairs, margin, only[0], only[1])


def trips_gate(pair: Pair, limit: float) -> bool:
    """Surely slower, and by the estimate more than the limit; or it no longer runs."""
    if pair.ratio is None:
        return pair.statuses[0] == "ok" != pair.statuses[1]
    return pair.ci95 is not None and pair.ci95[0] > 1 and pair.ratio > 1 + limit


def _by_configuration(results: Sequence[Result], keys: Sequence[str]) -> dict[str, Result]:
    jobs: dict[str, Result] = {}
    for result in results:
        name = label(result, keys)
        if name in jobs and "skipped" not in (result.status, jobs[name].status):
            raise ConfigError(
                f"Jobs {jobs[name].name} and {result.name} have the same settings, so it is not "
                "clear which to compare: name the folder of one run or one sweep."
            )
        if name not in jobs or result.status != "skipped":
            jobs[name] = result
    return jobs


def _series(a: Result, b: Result) -> Iterator[tuple[str, list[float], list[float]]]:
    if not a.status == b.status == "ok":
        return
    if a.launches and b.launches:
        yield "", launch_times(a), launch_times(b)
    others = {(row.op, row.bytes): row for row in b.collectives}
    for row in a.collectives:
        if other := others.get((row.op, row.bytes)):
            yield f"{row.op} of {row.bytes:,} bytes", row.launches_us, other.launches_us


def _pair(name: str, a: Result, b: Result) -> Pair:
    pair = Pair(name, a.name, b.name, statuses=(a.status, b.status))
    pair.config = _differences(a.config, b.config)
    if a.environment and b.environment:
        pair.environment = _differences(*map(msgspec.to_builtins, (a.environment, b.environment)))
    if a.diagnosis and b.diagnosis:
        pair.moved_ms = _moved(a.diagnosis, b.diagnosis)
    if a.launches and b.launches:
        if "train.global_batch_size" in pair.config:
            gain = (b.throughput.samples_per_s or 0) / (a.throughput.samples_per_s or 1)
            pair.warnings.append(
                f"The global batches differ, so a step is not the same work: B has {gain:.2f} "
                "times A's samples a second."
            )
        elif workload_of(a) != workload_of(b):
            pair.warnings.append(
                "The models or their inputs differ, so a step is not the same work."
            )
    return pair


def _differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> Differences:
    a, b = flatten(a), flatten(b)
    keys = (key for key in {**a, **b} if not key.startswith(_INCIDENTAL))
    return {key: (a.get(key), b.get(key)) for key in keys if a.get(key) != b.get(key)}


def _moved(a: Diagnosis, b: Diagnosis) -> dict[str, float]:
    (parts_a, operators_a), (parts_b, operators_b) = _ms_a_step(a), _ms_a_step(b)
    # An operator that is not among one side's top ones has no known time there.
    changes = {
        name: ms - operators_a[name] for name, ms in operators_b.items() if name in operators_a
    }
    largest = sorted(changes, key=lambda name: -abs(changes[name]))[:_OPERATORS_SHOWN]
    moved = {name: parts_b[name] - parts_a[name] for name in parts_a}
    return moved | {name: changes[name] for name in largest}


def _ms_a_step(diagnosis: Diagnosis) -> tuple[dict[str, float], dict[str, float]]:
    """The mean over ranks."""
    parts: dict[str, float] = defaultdict(float)
    operators: dict[str, float] = defaultdict(float)
    for rank in diagnosis.ranks:
        scale = 1000 * len(diagnosis.ranks) * max(1, len(rank.steps))
        parts["compute"] += rank.compute_us / scale
        parts["exposed communication"] += rank.exposed_comm_us / scale
        parts["idle"] += (rank.idle_us + rank.copy_us) / scale
        for operator in rank.top_operators:
            operators[operator.name] += operator.time_us / scale
    return parts, operators
