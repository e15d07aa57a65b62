"""Running planned jobs: one launch at a time, in rounds, with the record on disk kept current."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from expbench.analysis.summary import summarize, with_verification
from expbench.clusters.base import Cluster
from expbench.config.schema import Job
from expbench.report.progress import Progress
from expbench.report.tensorboard import write_tensorboard
from expbench.results.samples import Launch, LaunchRequest
from expbench.results.schema import Error, Status
from expbench.sweep.plan import PlannedJob


class _JobRun:
    def __init__(self, planned: PlannedJob) -> None:
        self.planned = planned
        self.result = planned.blank

    @property
    def is_open(self) -> bool:
        return self.result.status in ("pending", "running")

    @property
    def next_launch(self) -> Launch:
        """Verification comes first, so that no time is spent on timing a wrong job."""
        is_unverified = self.planned.job.verify and self.result.verification is None
        return "verify" if is_unverified else len(self.result.launches)

    def next_request(self) -> LaunchRequest:
        steps, path = self.result.config["train"]["steps"], self.planned.directory.path
        return LaunchRequest(str(path), self.next_launch, steps, self.result.pipeline)

    def record(self, status: Status, launches: int, error: Error | None = None) -> None:
        job, directory = self.planned.job, self.planned.directory
        base = replace(
            self.planned.blank, status=status, error=error, environment=directory.read_environment()
        )
        if verified := directory.read_verification():
            base = with_verification(base, verified)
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
        with progress.running(
            sum(run.planned.job.repeats + run.planned.job.verify for run in runs)
        ):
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
    job, request, done = run.planned.job, run.next_request(), len(run.result.launches)
    if run.result.status == "pending":
        run.record("running", 0)
    progress.launch_started(run.result, run.planned.directory, request.launch)
    if failure := cluster.launch(job, request, progress.tick):
        run.record(failure.status, done, failure.error)
    else:
        done += request.launch != "verify"
        run.record("ok" if done == job.repeats else "running", done)
    progress.launch_ended(run.result, run.planned.directory)
