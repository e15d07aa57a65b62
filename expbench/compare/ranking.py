"""Ranking jobs by throughput. Only jobs that run the same workload are ranked together."""

import math
from collections.abc import Sequence

from expbench.compare.estimator import Ratio
from expbench.compare.work import (
    common_unit,
    rate,
    shown_unit,
    step_inputs,
    time_per_unit,
    workload_of,
)
from expbench.results.schema import Result


class Ranking:
    """Jobs that have been timed and have a unit of work in common, fastest first."""

    def __init__(self, jobs: Sequence[Result]) -> None:
        self.unit = shown_unit(jobs) or "step"
        self._series = {id(job): time_per_unit(job, self.unit) for job in jobs}
        # The best is chosen from the same data, so any two jobs might end up being compared.
        self._comparisons = max(1, math.comb(len(jobs), 2))
        self.jobs = sorted(jobs, key=lambda job: -self.speed(job))
        self._most_launched = max(self.jobs, key=lambda job: len(job.launches))
        stopped = [job for job in jobs if len(job.launches) < len(self._most_launched.launches)]
        # A job that stopped early lost to the leader at that time, which may no longer lead.
        self._dropped = {id(job) for job in stopped if self._is_behind(job, self.jobs)}
        if stopped:  # their means cover fewer rounds, so order by paired ratios instead
            self.jobs.sort(key=self._relative_time)
            best = next(job for job in self.jobs if id(job) not in self._dropped)
            self.jobs.sort(key=lambda job: job is not best)

    @property
    def best(self) -> Result:
        return self.jobs[0]

    @property
    def speed_unit(self) -> str:
        return f"{self.unit}s/s"

    def speed(self, job: Result) -> float:
        return rate(job, self.unit)

    def lead_over(self, other: Result) -> Ratio:
        """The best job's throughput divided by the other's."""
        return self._ratio(self.best, other)

    def ties(self) -> list[Result]:
        """The jobs that have not been shown to be slower."""
        rest = (job for job in self.jobs[1:] if id(job) not in self._dropped)
        return [job for job in rest if not self._is_behind(job, [self.best])]

    def by_world_size(self) -> dict[int, "Ranking"]:
        groups: dict[int, list[Result]] = {}
        for result in self.jobs:
            groups.setdefault(result.job.dims.world_size, []).append(result)
        return {size: Ranking(groups[size]) for size in sorted(groups)}

    def _is_behind(self, job: Result, rivals: Sequence[Result]) -> bool:
        return any(self._ratio(rival, job).is_above_one for rival in rivals if rival is not job)

    def _ratio(self, a: Result, b: Result) -> Ratio:
        return Ratio(self._series[id(a)], self._series[id(b)], self._comparisons)

    def _relative_time(self, job: Result) -> float:
        return 1.0 if job is self._most_launched else self._ratio(self._most_launched, job).value


def rankings(results: Sequence[Result], statuses: Sequence[str] = ("ok",)) -> list[Ranking]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        # A job without its collectives is a lower bound, not a set-up that one could choose.
        # Emulated float8 has the speed of no real set-up.
        if (
            result.status in statuses
            and result.launches
            and not (result.job.parallelism.skips_collectives or result.job.emulates_float8)
        ):
            groups.setdefault(workload_of(result), []).append(result)
    return [Ranking(part) for group in groups.values() for part in _split_by_unit(group)]


def _split_by_unit(jobs: list[Result]) -> list[list[Result]]:
    """Splits jobs into groups that share a unit of work. A job of unknown work stands alone."""
    if common_unit(jobs):
        return [jobs]
    parts: dict[object, list[Result]] = {}
    for job in jobs:
        unit = common_unit([job])
        parts.setdefault(step_inputs(job) or id(job) if unit == "step" else unit, []).append(job)
    return list(parts.values())


def ranked(results: Sequence[Result]) -> list[Result]:
    return in_order_of(rankings(results), results)


def in_order_of(found: Sequence[Ranking], results: Sequence[Result]) -> list[Result]:
    """All results in display order: each ranking in turn, then the unranked jobs."""
    order = [job for ranking in found for job in ranking.jobs]
    placed = set(map(id, order))
    rest = (result for result in results if id(result) not in placed)
    return order + sorted(
        rest, key=lambda result: (result.status != "ok", -(result.throughput.samples_per_s or 0))
    )
