"""Sending each job to its cluster: straight to its runners, or into Slurm's queue."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from importlib import import_module

from expbench.config.schema import Job
from expbench.launch.clusters import CLUSTERS
from expbench.launch.clusters.base import Cluster
from expbench.launch.clusters.slurm.allocation import is_submitted
from expbench.launch.clusters.slurm.commands import SlurmError, require_slurm
from expbench.launch.task import task_of
from expbench.results.manifest import RootDirectory
from expbench.sweep.kind import Kind
from expbench.sweep.plan import PlannedJob
from expbench.sweep.progress import Progress
from expbench.sweep.publish import close_open
from expbench.sweep.queue import SlurmQueue, plan_submissions

_FOR_RESULTS = ("tensorboard.plugins.hparams.summary_v2", "scipy.special", "jinja2")


class Dispatcher:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._clusters: dict[str, Cluster] = {}
        self._cleanup = ExitStack()

    def cluster(self, job: Job) -> Cluster:
        if (name := job.cluster.name) not in self._clusters:
            cluster = CLUSTERS[name](self._progress.say)
            self._clusters[name] = self._cleanup.enter_context(closing(cluster))
        return self._clusters[name]

    def check(self, jobs: Sequence[PlannedJob], root: RootDirectory) -> None:
        """Raises ConfigError, before anything is written, if a cluster cannot run its jobs."""
        queued, direct = _split_queued_and_direct(jobs)
        for submission in plan_submissions(queued, root):
            require_slurm()
            submission.script(root)
        for group in _by_cluster(direct):
            self.cluster(group[0]).check(group)

    def warm_up(self, jobs: Sequence[PlannedJob], takes_turns: bool = False) -> None:
        """Has this machine's runner import torch, while the driver imports what results need."""
        first = next((planned.job for planned in jobs if planned.runs), None)
        if first is None or first.cluster.name != "local" or first.cluster.dry_run:
            return
        self.cluster(first).check([first])
        self.cluster(first).preload(first, task_of(first).rank_module, takes_turns)
        for module in _FOR_RESULTS:
            import_module(module)

    def dry_run(self, jobs: Sequence[PlannedJob], root: RootDirectory) -> Iterator[str]:
        queued, direct = _split_queued_and_direct(jobs)
        yield from (submission.script(root) for submission in plan_submissions(queued, root))
        yield from (self.cluster(group[0]).dry_run(group) for group in _by_cluster(direct))

    def run(self, jobs: Sequence[PlannedJob], kind: Kind) -> None:
        queued, direct = _split_queued_and_direct(jobs)
        with closing(SlurmQueue(kind, self._progress)) as queue:
            try:
                queue.submit(queued)
                if direct:
                    kind.drive(direct, self.cluster, self._progress, kind.root.stop_if_asked)
                queue.wait()
            except BaseException:
                with suppress(SlurmError, OSError):
                    queue.cancel()
                still_queued = {
                    planned.directory
                    for submission in queue.live
                    for planned in kind.with_added_jobs(submission.jobs)
                }
                left = (x for x in kind.with_added_jobs(jobs) if x.directory not in still_queued)
                close_open(left, "cancelled")
                raise

    def close(self) -> None:
        self._cleanup.close()


def _split_queued_and_direct(
    jobs: Sequence[PlannedJob],
) -> tuple[list[PlannedJob], list[PlannedJob]]:
    running = [planned for planned in jobs if planned.runs]
    queued = [planned for planned in running if is_submitted(planned.job)]
    return queued, [planned for planned in running if not is_submitted(planned.job)]


def _by_cluster(jobs: Sequence[PlannedJob]) -> Iterator[list[Job]]:
    for name in CLUSTERS:
        if group := [planned.job for planned in jobs if planned.job.cluster.name == name]:
            yield group
