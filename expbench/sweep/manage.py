"""Working on a folder that an earlier command made: its status, and resuming or cancelling it."""

import time
from contextlib import chdir, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from expbench.clusters.slurm.commands import SlurmError
from expbench.config.errors import ConfigError
from expbench.report.progress import Progress
from expbench.results.manifest import Root
from expbench.results.schema import FINISHED, OPEN
from expbench.results.submissions import Submission
from expbench.sweep.dispatch import Dispatcher
from expbench.sweep.plan import PlannedJob, planned_jobs
from expbench.sweep.queue import Queue, describe_state
from expbench.sweep.record import close_open, conclude, publish

_STOP_PATIENCE_S = 60


@dataclass
class Standing:
    """A folder's jobs, once Slurm has been asked about those that were submitted."""

    root: Root
    jobs: list[PlannedJob]
    has_driver: bool
    queue: Queue
    in_slurm: dict[str, str] = field(default_factory=dict)  # by job name


def look_at(directory: Path) -> Standing:
    directory = directory.resolve()
    root = Root.above(directory)
    jobs = every = planned_jobs(root)
    if directory != root.path:
        jobs = [planned for planned in every if planned.directory.path.is_relative_to(directory)]
    if not jobs:
        raise ConfigError(f"{directory} is no job of the sweep in {root.path}: name that folder.")
    standing = Standing(root, jobs, root.is_held(), Queue(root, Progress(quiet=True)))
    if not standing.has_driver:
        standing.queue.adopt(every)
        standing.in_slurm = _ask_slurm(standing.queue)
    return standing


def _ask_slurm(queue: Queue) -> dict[str, str]:
    trouble = None
    try:
        queue.poll()
    except SlurmError as error:
        trouble = f"Slurm cannot be asked: {error}"
    return {
        planned.blank.name: trouble or describe_state(ticket)
        for ticket in queue.live
        for planned in ticket.jobs
    }


def settle(directory: Path) -> None:
    """Records what has become of any jobs that were left to Slurm."""
    with suppress(ConfigError):  # results can be read without their manifest
        if Submission.all_in(Root.above(directory.resolve())):
            look_at(directory)


def resume(directory: Path, progress: Progress) -> None:
    standing = look_at(directory)
    root = standing.root
    with root.held(), closing(Dispatcher(progress)) as dispatcher:
        for planned in standing.jobs:
            if text := standing.in_slurm.get(planned.blank.name):
                raise ConfigError(f"{text}: wait for it, or stop it with `expbench cancel`.")
        left = [planned for planned in standing.jobs if not _is_finished(planned)]
        if not left:
            progress.say("Every job has finished already.")
            return
        if any(planned.job.cluster.name == "external" for planned in left):
            raise ConfigError("A job of cluster=external cannot be resumed: launch it again.")
        home = Path(root.read_manifest().working_directory)
        with chdir(home if home.is_dir() else Path.cwd()):
            dispatcher.check(left, root)
            for planned in left:
                planned.directory.start_afresh(planned.job, planned.blank)
                publish(planned.blank, planned.directory)  # a skipped job has its events, too
            progress.announce([planned.blank for planned in left], root.path)
            dispatcher.run(left, root)
            dispatcher.close()
            conclude(planned_jobs(root), left, root, progress)


def cancel(directory: Path) -> list[PlannedJob]:
    """Returns the jobs that were still open."""
    standing = look_at(directory)
    root, queue = standing.root, standing.queue
    unfinished = [planned for planned in standing.jobs if planned.result().status in OPEN]
    if standing.has_driver:
        if root.path != directory.resolve():
            raise ConfigError(f"One driver runs all the jobs in {root.path}: cancel that folder.")
        root.ask_to_stop()
        deadline = time.monotonic() + _STOP_PATIENCE_S
        while root.is_held():
            if time.monotonic() > deadline:
                raise OSError(f"The driver in {root.path} was asked to stop, and has not yet")
            time.sleep(0.2)
        queue.adopt(standing.jobs)
    names = {planned.blank.name for planned in unfinished}
    queue.live = [t for t in queue.live if any(each.blank.name in names for each in t.jobs)]
    try:
        queue.cancel()
    except SlurmError as error:
        raise OSError(str(error)) from None
    close_open(unfinished, "cancelled")
    return unfinished


def _is_finished(planned: PlannedJob) -> bool:
    try:
        return planned.directory.read_result().status in FINISHED
    except (ConfigError, FileNotFoundError):  # damaged, or never written
        return False
