"""Ranking jobs by throughput, among those that do the same work per sample."""

import json
import math
from collections.abc import Sequence

from expbench.analysis.estimate import Ratio, Series
from expbench.results.schema import Result


class Ranking:
    """Jobs that have been timed, fastest first."""

    def __init__(self, jobs: Sequence[Result]) -> None:
        # Jobs of version 0.1 keep the order of the throughputs that it stored.
        self._by_median = all(job.step_ms and job.step_ms.basis == "median" for job in jobs)
        self._series = {id(job): _time_per_sample(job, self._by_median) for job in jobs}
        # The best is chosen from the same data, so any two jobs might end up being compared.
        self._comparisons = max(1, math.comb(len(jobs), 2))
        self.jobs = sorted(jobs, key=lambda job: -speed(job))
        self._longest = max(self.jobs, key=lambda job: len(job.launches))
        stopped = [job for job in jobs if len(job.launches) < len(self._longest.launches)]
        # Such a job fell behind the best of its time, which may not be the best now.
        self._dropped = {id(job) for job in stopped if self._is_behind(job, self.jobs)}
        if stopped:  # they met the machine in other rounds, so their own means may mislead
            self.jobs.sort(key=self._relative_time)
            best = next(job for job in self.jobs if id(job) not in self._dropped)
            self.jobs.sort(key=lambda job: job is not best)

    @property
    def best(self) -> Result:
        return self.jobs[0]

    def lead_over(self, other: Result) -> Ratio:
        """The best job's throughput divided by the other's."""
        return self._ratio(self.best, other)

    def speed_over(self, other: Result) -> float:
        """The value of `lead_over`, except that version 0.1's agrees with its stored table."""
        return speed(self.best) / speed(other) if self._by_median else self.lead_over(other).value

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
        return 1.0 if job is self._longest else self._ratio(self._longest, job).value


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
    return list(map(Ranking, groups.values()))


def ranked(results: Sequence[Result]) -> list[Result]:
    """All results in display order: each ranking in turn, then the unranked jobs."""
    order = [job for ranking in rankings(results) for job in ranking.jobs]
    placed = set(map(id, order))
    rest = (result for result in results if id(result) not in placed)
    return order + sorted(rest, key=lambda result: (result.status != "ok", -speed(result)))


def workload_of(result: Result) -> str:
    """A string that is equal for jobs that do the same work for each sample."""
    job = result.job
    what = [job.model.name, job.model.builder, job.model.factory, job.model.args]
    what += [job.script.path, speed_unit(result)] if job.is_script else []
    what += ["synthetic"] if job.data.synthetic and result.phases_ms.data is not None else []
    shapes = result.model.shapes_of_a_sample
    optimizer = job.train.optimizer if job.train.mode == "full" else None
    return json.dumps([what, shapes, job.train.mode, optimizer == "none"], sort_keys=True)


def speed(result: Result) -> float:
    """Samples per second, or steps per second for a script whose samples were not counted."""
    steps_per_s = 1000 / result.step_ms.estimate if result.step_ms else 0.0
    return result.throughput.samples_per_s or steps_per_s


def speed_unit(result: Result) -> str:
    return "samples/s" if result.throughput.samples_per_s else "steps/s"


def speed_ratio(base: Result, other: Result, comparisons: int = 1) -> Ratio:
    """The other's throughput divided by that of `base`."""
    return Ratio(_time_per_sample(other), _time_per_sample(base), comparisons)


def _time_per_sample(result: Result, by_median: bool = False) -> Series:
    return Series.of_steps(result, by_median).per(result.samples_per_step or 1)
