"""Sending each job to its cluster: straight to its runners, or into Slurm's queue."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress

from expbench.clusters import CLUSTERS
from expbench.clusters.base import Cluster
from expbench.clusters.slurm.allocation import is_submitted
from expbench.clusters.slurm.commands import SlurmError, require_slurm
from expbench.config.schema import Job
from expbench.report.progress import Progress
from expbench.results.manifest import Root
from expbench.sweep.driver import Driver
from expbench.sweep.plan import PlannedJob
from expbench.sweep.queue import Queue, tickets_for
from expbench.sweep.record import close_open


class Dispatcher:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._clusters: dict[str, Cluster] = {}
        self._open = ExitStack()

    def cluster(self, job: Job) -> Cluster:
        if (name := job.cluster.name) not in self._clusters:
            cluster = CLUSTERS[name](self._progress.say)
            self._clusters[name] = self._open.enter_context(closing(cluster))
        return self._clusters[name]

    def check(self, jobs: Sequence[PlannedJob], root: Root) -> None:
        """Raises ConfigError, before anything is written, if a cluster is not fit for its jobs."""
        queued, direct = _by_route(jobs)
        for ticket in tickets_for(queued, root):
            require_slurm()
            ticket.script(root)
        for group in _by_cluster(direct):
            self.cluster(group[0]).check(group)

    def dry_run(self, jobs: Sequence[PlannedJob], root: Root) -> Iterator[str]:
        queued, direct = _by_route(jobs)
        yield from (ticket.script(root) for ticket in tickets_for(queued, root))
        yield from (self.cluster(group[0]).dry_run(group) for group in _by_cluster(direct))

    def run(self, jobs: Sequence[PlannedJob], root: Root) -> None:
        queued, direct = _by_route(jobs)
        with closing(Queue(root, self._progress)) as queue:
            try:
                queue.submit(queued)
                if direct:
                    Driver(self.cluster, self._progress, root.stop_if_asked).run(direct)
                queue.wait()
            except BaseException:
                with suppress(SlurmError, OSError):
                    queue.cancel()
                still_queued = {id(planned) for ticket in queue.live for planned in ticket.jobs}
                close_open((each for each in jobs if id(each) not in still_queued), "cancelled")
                raise

    def close(self) -> None:
        self._open.close()


def _by_route(jobs: Sequence[PlannedJob]) -> tuple[list[PlannedJob], list[PlannedJob]]:
    running = [planned for planned in jobs if planned.runs]
    queued = [planned for planned in running if is_submitted(planned.job)]
    return queued, [planned for planned in running if not is_submitted(planned.job)]


def _by_cluster(jobs: Sequence[PlannedJob]) -> Iterator[list[Job]]:
    for name in CLUSTERS:
        if group := [planned.job for planned in jobs if planned.job.cluster.name == name]:
            yield group
