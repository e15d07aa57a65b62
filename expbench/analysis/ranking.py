"""Which job is best, among those that do the same work for each sample."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from expbench.analysis.ratio import Ratio, launch_times
from expbench.results.schema import Result


@dataclass
class Contest:
    """Finished jobs, fastest first."""

    jobs: list[Result]

    @property
    def best(self) -> Result:
        return self.jobs[0]

    def lead_over(self, other: Result) -> Ratio:
        """The best job's throughput over the other's, allowing for there being many others."""
        return speed_ratio(other, self.best, comparisons=max(1, len(self.jobs) - 1))

    def ties(self) -> list[Result]:
        leads = ((other, self.lead_over(other).interval) for other in self.jobs[1:])
        return [other for other, interval in leads if interval is None or interval[0] <= 1]

    def by_world_size(self) -> dict[int, "Contest"]:
        sizes = sorted({job.config["world_size"] for job in self.jobs})
        return {
            n: Contest([job for job in self.jobs if job.config["world_size"] == n]) for n in sizes
        }


def contests(results: Sequence[Result]) -> list[Contest]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        if result.status == "ok" and result.launches and _trains_together(result):
            groups.setdefault(workload_of(result), []).append(result)
    return [Contest(sorted(jobs, key=lambda job: -speed(job))) for jobs in groups.values()]


def ranked(results: Sequence[Result]) -> list[Result]:
    """Contest by contest, and then the jobs that are in none."""
    order = [job for contest in contests(results) for job in contest.jobs]
    placed = set(map(id, order))
    rest = (result for result in results if id(result) not in placed)
    return order + sorted(rest, key=lambda result: (result.status != "ok", -speed(result)))


def workload_of(result: Result) -> str:
    model = result.config["model"]
    shapes = [shape[1:] for shape in result.model.input_shapes or ()]
    what = [model[key] for key in ("name", "builder", "factory", "args")]
    return json.dumps([what, shapes, result.config["train"]["mode"]], sort_keys=True)


def speed(result: Result) -> float:
    return result.throughput.samples_per_s or 0.0


def speed_ratio(base: Result, other: Result, comparisons: int = 1) -> Ratio:
    def speeds(result: Result) -> list[float]:
        return [result.config["train"]["global_batch_size"] / ms for ms in launch_times(result)]

    return Ratio(speeds(base), speeds(other), comparisons)


def _trains_together(result: Result) -> bool:
    """A job without its collectives is a bound, not a set-up that one could choose."""
    options = result.config["parallelism"]
    return options["comms"] or options["data"] != "ddp"
