"""Running planned jobs: one launch at a time, in rounds, with the record on disk kept current."""

from collections.abc import Callable, Sequence

from expbench.clusters.base import Cluster
from expbench.config.schema import Job
from expbench.report.progress import Progress
from expbench.results.samples import Launch, LaunchRequest
from expbench.results.schema import OPEN, Error, Result, Status
from expbench.sweep.plan import PlannedJob
from expbench.sweep.record import current_commit, record


class Driver:
    def __init__(
        self,
        cluster_of: Callable[[Job], Cluster],
        progress: Progress,
        stop_if_asked: Callable[[], None] = lambda: None,
    ) -> None:
        self._cluster_of, self._progress, self._stop_if_asked = cluster_of, progress, stop_if_asked
        self._commit = current_commit()

    def run(self, jobs: Sequence[PlannedJob]) -> None:
        """Every job's first launch, then every job's second, so that drift hits them all alike."""
        standing = [(planned, planned.blank) for planned in jobs]
        with self._progress.running(sum(each.job.repeats + each.job.verify for each in jobs)):
            while standing:
                standing = [
                    (planned, result)
                    for planned, before in standing
                    if (result := self._launch(planned, before)).status in OPEN
                ]

    def _launch(self, planned: PlannedJob, result: Result) -> Result:
        job, directory, done = planned.job, planned.directory, result.launches_done
        self._stop_if_asked()
        # Verification comes first, so that no time is spent on timing a wrong job.
        is_unverified = job.verify and job.task == "train" and result.verification is None
        launch: Launch = "verify" if is_unverified else done
        steps = result.config["train"]["steps"]
        request = LaunchRequest(str(directory.path), launch, steps, result.pipeline)
        if result.status == "pending":
            result = self._record(planned, "running", 0)

        self._progress.launch_started(result, directory, launch)
        if failure := self._cluster_of(job).launch(job, request, self._tick):
            result = self._record(planned, failure.status, done, failure.error)
        else:
            done += launch != "verify"
            result = self._record(planned, "ok" if done == job.repeats else "running", done)
        self._progress.launch_ended(result, directory)
        return result

    def _record(
        self, planned: PlannedJob, status: Status, launches: int, error: Error | None = None
    ) -> Result:
        return record(planned, status, launches, error, self._commit)

    def _tick(self) -> None:
        self._progress.tick()
        self._stop_if_asked()
