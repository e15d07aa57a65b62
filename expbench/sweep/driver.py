"""Running planned jobs: one launch at a time, in rounds, with the record on disk kept current."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from expbench.analysis.summary import summarize
from expbench.clusters.base import Cluster
from expbench.config.schema import Job
from expbench.report.progress import Progress
from expbench.report.tensorboard import write_tensorboard
from expbench.results.samples import LaunchRequest
from expbench.results.schema import Error, Status
from expbench.sweep.plan import PlannedJob


class _JobRun:
    def __init__(self, planned: PlannedJob) -> None:
        self.planned = planned
        self.result = planned.blank

    @property
    def is_open(self) -> bool:
        return self.result.status in ("pending", "running")

    def next_request(self) -> LaunchRequest:
        steps = self.result.config["train"]["steps"]
        return LaunchRequest(str(self.planned.directory.path), len(self.result.launches), steps)

    def record(self, status: Status, launches: int, error: Error | None = None) -> None:
        job, directory = self.planned.job, self.planned.directory
        base = replace(
            self.planned.blank, status=status, error=error, environment=directory.read_environment()
        )
        records = [directory.read_records(launch, job.ranks) for launch in range(launches)]
        result = summarize(base, job, records)
        directory.write_result(result)
        self.result = result
        if not self.is_open:
            write_tensorboard(result, directory)


def run_jobs(
    jobs: Sequence[PlannedJob], cluster_of: Callable[[Job], Cluster], progress: Progress
) -> None:
    """Every job's first launch, then every job's second, so that drift hits them all alike."""
    runs = [_JobRun(planned) for planned in jobs if planned.runs]
    try:
        with progress.running(sum(run.planned.job.repeats for run in runs)):
            while unfinished := [run for run in runs if run.is_open]:
                for run in unfinished:
                    _launch(run, cluster_of(run.planned.job), progress)
    finally:
        for run in runs:
            if run.is_open:
                done, wanted = len(run.result.launches), run.planned.job.repeats
                run.record(
                    "cancelled", done, Error(None, f"Stopped after {done} of {wanted} launches.")
                )


def _launch(run: _JobRun, cluster: Cluster, progress: Progress) -> None:
    job, request = run.planned.job, run.next_request()
    if request.index == 0:
        run.record("running", 0)
    progress.launch_started(run.result, run.planned.directory)
    if failure := cluster.launch(job, request, progress.tick):
        run.record(failure.status, request.index, failure.error)
    else:
        done = request.index + 1
        run.record("ok" if done == job.repeats else "running", done)
    progress.launch_ended(run.result, run.planned.directory)
