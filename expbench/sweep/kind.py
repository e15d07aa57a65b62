"""What differs between the commands that fill a folder with jobs.

A folder's manifest names its kind, which supplies the launch policy, resuming and the report.
"""

import shlex
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from expbench.compare.ranking import ranked
from expbench.config.errors import ConfigError
from expbench.config.keys import updated
from expbench.config.schema import Job
from expbench.config.secret_variables import hidden_in_override
from expbench.launch.clusters.base import Cluster
from expbench.launch.clusters.slurm.ending import RESTARTED
from expbench.report.document import Document
from expbench.report.terminal import show
from expbench.report.wandb import send_to_wandb
from expbench.results.collection import read_folder, watched_runs
from expbench.results.manifest import Manifest, Origin, RootDirectory
from expbench.results.schema import FINISHED, Result
from expbench.sweep.driver import Driver
from expbench.sweep.exits import exit_status
from expbench.sweep.extend import jobs_to_resume, record_in_manifest
from expbench.sweep.out_of_memory import store_fixes
from expbench.sweep.plan import PlannedJob, planned_jobs
from expbench.sweep.policy import FixedRepeats, Policy, UntilSettled
from expbench.sweep.progress import Progress
from expbench.sweep.publish import publish
from expbench.sweep.report.document import sweep_document
from expbench.sweep.report.files import write_report
from expbench.system.secrets import HIDDEN, replace_secrets

# They are named, not imported, so that each can live with its feature.
KINDS = {
    "sweep": "expbench.sweep.kind:Kind",
    "ab": "expbench.ab.kind:AbKind",
    "tune": "expbench.tune.kind:TuneKind",
    "calibrate": "expbench.prediction.kind:CalibrateKind",
    "watch": "expbench.watch.kind:WatchKind",
}
_FOLDER_KEYS = ("hydra.run.dir", "hydra.sweep.dir")

Word = str | Sequence[str]  # an argument; a side of `ab` is one that holds several overrides


class Kind:
    """A single run or a sweep. Other commands override what they do differently."""

    name = "sweep"
    names_a_winner = False  # whether `best` is its answer, and not only its fastest job

    def __init__(self, root: RootDirectory, **options: Any) -> None:
        self.root, self.options = root, options
        self.origin: Origin | None = None

    def begin(self, words: Sequence[Word], script: Sequence[str]) -> None:
        """Notes the time and the command line, which is `expbench WORDS -- SCRIPT`."""
        typed = [x for x in map(_hidden, words) if not x.startswith(_FOLDER_KEYS)]
        line = ["expbench", *typed, *(["--"] if script else [])]
        line += replace_secrets("", list(script), lambda secret: HIDDEN)
        self.origin = Origin(time.time(), shlex.join(line))

    def write_manifest(self, jobs: Sequence[PlannedJob]) -> None:
        entries = [planned.entry(self.root) for planned in jobs]
        self.root.write_manifest(
            Manifest(str(Path.cwd()), entries, self.name, self.options, self.origin)
        )

    # Running

    def drive(
        self,
        jobs: Sequence[PlannedJob],
        cluster_of: Callable[[Job], Cluster],
        progress: Progress,
        stop_if_asked: Callable[[], None] = lambda: None,
        changes: Mapping[str, Any] | None = None,
    ) -> None:
        """Launches jobs until the policy is done. `changes` apply to each, and are not stored."""
        if changes:
            jobs = [replace(each, job=updated(each.job, changes)) for each in jobs]
        Driver(cluster_of, progress, self.policy(jobs, progress), stop_if_asked).run(jobs)

    def policy(self, jobs: Sequence[PlannedJob], progress: Progress) -> Policy:
        if any(planned.job.is_adaptive for planned in jobs):
            return UntilSettled(progress.unsettled)
        return FixedRepeats()

    def with_added_jobs(self, jobs: Sequence[PlannedJob]) -> Sequence[PlannedJob]:
        """The jobs that a driver was started with, and any that its policy has added since."""
        return jobs

    def start_allocation(
        self, jobs: Sequence[PlannedJob], is_requeued: bool, progress: Progress
    ) -> Sequence[PlannedJob]:
        """Those of a Slurm submission's jobs that its driver has to start with."""
        if is_requeued:
            print(f"{RESTARTED}, since Slurm has requeued this job.")
            jobs = jobs_to_resume(jobs, {})
            for planned in jobs:
                planned.reopen()
        else:
            jobs = [planned.with_secrets() for planned in jobs]
        jobs = [planned for planned in jobs if planned.result().status not in FINISHED]
        progress.announce([planned.blank for planned in jobs], self.root.path)
        return jobs

    def conclude(self, ran: Sequence[PlannedJob], progress: Progress) -> None:
        """Writes the report, and sends the jobs that this command ran to W&B."""
        store_fixes(ran, progress)
        jobs = [each for each in planned_jobs(self.root) if each.directory.job_file.exists()]
        if jobs and self.root.folder(jobs[0].directory) != ".":  # a single run has no report
            results, folder = [planned.result() for planned in jobs], self.root.path
            write_report(self.ordered(results), folder, self.document(results, folder))
        send_to_wandb([planned.result() for planned in ran], self.root.path, progress.say)

    # Resuming and cancelling

    def check_resumable(self) -> None:
        """Raises a ConfigError if expbench does not run this kind's job."""

    def check_cancellable(self) -> None:
        """Likewise."""

    def to_resume(
        self, jobs: Sequence[PlannedJob], changes: dict[str, Any], progress: Progress
    ) -> list[PlannedJob]:
        """The jobs to start a driver with. It writes nothing."""
        left = jobs_to_resume(jobs, changes)
        if not left:
            progress.say("Every job has finished already. For more launches, add repeats=auto.")
        if any(planned.job.cluster.name == "external" for planned in left):
            raise ConfigError("A job of cluster=external cannot be resumed: launch it again.")
        return left

    def reopen(
        self, jobs: Sequence[PlannedJob], changes: dict[str, Any], progress: Progress
    ) -> None:
        """Prepares the folder for what `to_resume` chose."""
        if changes or any(planned.is_extended for planned in jobs):
            record_in_manifest(self.root, jobs)
        for planned in jobs:
            planned.reopen()
            if not planned.runs:  # this restores a skipped job's TensorBoard events
                publish(planned.blank, planned.directory)
        progress.announce([planned.blank for planned in jobs], self.root.path)

    def after_resume(self, has_changes: bool) -> None:
        """Called once the results are printed, unless the user interrupted."""

    # Reporting

    def own_status(self) -> Document | None:
        """What `status` shows instead of the table of jobs."""
        return None

    def report(self, wandb_project: str | None, printed: Document | None = None) -> None:
        """Rebuilds the folder's report from the disk, and prints it or another document."""
        folder = self.root.path
        results, problems = self.read_results()
        document = self.document(results, folder)
        document.warnings = [*problems, *watched_runs(folder)]
        try:
            write_report(self.ordered(results), folder, document)
        finally:  # print the results even if the folder is read-only
            show(printed or document)
        if wandb_project:
            send_to_wandb(results, folder, Progress().say, wandb_project)

    def standing(self) -> str:
        """A line on how far the command has got, if its jobs' statuses do not say that."""
        return ""

    def is_finished(self, results: Sequence[Result]) -> bool:
        return all(result.status in FINISHED for result in results)

    def read_results(self) -> tuple[Sequence[Result], Sequence[str]]:
        """The folder's results, and a sentence on each that cannot be read."""
        return read_folder(self.root.path)

    def ordered(self, results: Sequence[Result]) -> Sequence[Result]:
        """The order of summary.csv."""
        return ranked(results)

    def best(self, results: Sequence[Result]) -> Result | None:
        return next(iter(ranked([each for each in results if each.status == "ok"])), None)

    def document(
        self, results: Sequence[Result], folder: Path, explained: Collection[str] = ()
    ) -> Document:
        """`results` are those under `folder`, which may be one job's."""
        return sweep_document(results, folder, explained)

    def exit_status(self, results: Sequence[Result]) -> int:
        return exit_status(results)


def _hidden(word: Word) -> str:
    return hidden_in_override(word) if isinstance(word, str) else shlex.join(map(_hidden, word))


def kind_of(root: RootDirectory) -> Kind:
    stored = root.read_kind()
    if stored.kind not in KINDS:
        raise ConfigError(f"`expbench {stored.kind}` made {root.path}: upgrade expbench.")
    kind: Kind = resolve_name(KINDS[stored.kind])(root, **stored.options)
    kind.origin = stored.origin
    return kind
