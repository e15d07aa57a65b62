"""Deciding, before anything starts, what each job of a sweep will be and whether it runs."""

import shlex
import shutil
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from expbench.config.errors import ConfigError, Conflict
from expbench.config.hydra.compose import Composed
from expbench.config.keys import as_dict, parse_override, shown_override, updated
from expbench.config.resolve import Resolved
from expbench.config.revision import repository, subject_and_depth
from expbench.config.schema import Job
from expbench.config.secret_variables import (
    JobSecrets,
    SecretVariables,
    mask_for,
    with_secrets,
    without_secrets,
)
from expbench.config.stock import TUNED_NOTE
from expbench.config.warnings import JobWarning, unused_setting
from expbench.launch.clusters.base import Cluster
from expbench.launch.clusters.probe import ask_torch
from expbench.report.wandb import require_wandb
from expbench.results.directory import RunDirectory
from expbench.results.manifest import Entry, RootDirectory
from expbench.results.schema import Error, Result, Revision
from expbench.results.warnings import uncommitted_changes
from expbench.sweep.preflight import check_backend, reads_tokens
from expbench.sweep.tasks import check_job, identity, tuned_defaults
from expbench.system.git import has_uncommitted_changes

EXTENSION_KEYS = ("repeats", "margin_pct", "budget_s")  # what `resume` may change
LARGEST_BATCH = {"train.batch_size": "max", "train.global_batch_size": None}
WITHOUT_A_SEARCH = "outside `expbench tune` without train.batch_size=max"
_NO_SEQUENCES = {"cpu.seq_len": None, "accelerator.seq_len": None}


@dataclass
class PlannedJob:
    job: Job
    directory: RunDirectory
    blank: Result  # the result before any launch; its status is `pending` or `skipped`
    duplicate_of: "PlannedJob | None" = None
    is_paired: bool = False  # it is compared with another job while both run
    is_extended: bool = False  # it keeps its earlier launches, and gets more
    secrets: JobSecrets = field(default_factory=JobSecrets)

    @property
    def stored_job(self) -> Job:
        return updated(self.job, self.secrets.stored_settings)

    def with_secrets(self) -> "PlannedJob":
        """Makes a job that was read from a manifest ready to run."""
        job, secrets = with_secrets(self.job)
        return replace(self, job=job, secrets=secrets)

    @property
    def runs(self) -> bool:
        return self.blank.status == "pending"

    @property
    def wants_largest_batch(self) -> bool:
        return self.blank.config["train"]["batch_size"] == "max"

    @property
    def is_compared(self) -> bool:
        """Whether its launches depend on how it compares with other jobs."""
        return self.job.is_adaptive or self.is_paired

    def result(self) -> Result:
        """Returns the result on disk, or the initial result if none has been written."""
        return self.directory.read_result() if self.directory.result_file.exists() else self.blank

    def entry(self, root: RootDirectory) -> Entry:
        folder = root.folder(self.directory)
        return Entry(folder, self.stored_job, self.blank, self.is_paired, self.is_extended)

    def reopen(self) -> None:
        """Prepares the run directory for another attempt, or for more launches."""
        if not self.is_extended:
            self.directory.reset(self.stored_job, self.blank)
            return
        result = self.result().with_config({key: getattr(self.job, key) for key in EXTENSION_KEYS})
        self.directory.write_job(self.stored_job)
        self.directory.write_result(replace(result, status="pending", error=None))
        shutil.rmtree(self.directory.tensorboard, ignore_errors=True)  # it is written anew


def planned_jobs(root: RootDirectory) -> list[PlannedJob]:
    entries = root.read_manifest().entries
    return [
        PlannedJob(
            each.job, root.directory(each), each.blank, None, each.is_paired, each.is_extended
        )
        for each in entries
    ]


class Planner:
    """Remembers the jobs that it has planned, since a sweeper may send them in several batches."""

    def __init__(self, is_paired: bool = False) -> None:
        self._is_paired = is_paired
        self.secrets = SecretVariables()
        self._by_identity: dict[str, PlannedJob] = {}
        self._directories: set[Path] = set()
        self._is_dirty = cache(has_uncommitted_changes)

    def plan(self, composed: Composed, name: str, cluster: Cluster) -> PlannedJob:
        if composed.directory in self._directories:
            raise ConfigError(
                f"Two jobs would share {composed.directory}: "
                "put ${hydra.job.num} in hydra.sweep.subdir."
            )
        self._directories.add(composed.directory)

        job, skip, duplicate_of = composed.job, None, None
        warnings: list[JobWarning] = []
        overrides = dict(map(parse_override, composed.overrides))
        check_backend(job)
        if job.wandb.project:
            require_wandb()
        try:
            job, warnings = resolved(job, cluster.resolve, overrides)
        except Conflict as conflict:
            skip = mask_for(job)(str(conflict))
        else:
            # A pair of identical jobs is a fair test of the comparison itself.
            key = identity(as_asked(job, composed.job))
            if not self._is_paired and (duplicate_of := self._by_identity.get(key)):
                skip = f"Same as job {duplicate_of.blank.name} in every setting that takes effect."

        if "margin_pct" in overrides and not (job.is_adaptive or job.revision or self._is_paired):
            warnings.append(unused_setting("margin_pct", "without repeats=auto"))
        if job.tune.memory_gib and not composed.job.wants_largest_batch:
            warnings.append(unused_setting("tune.memory_gib", WITHOUT_A_SEARCH))
        if job.revision and self._is_dirty(root := repository(job)):
            warnings.append(uncommitted_changes(str(root)))
        secrets = self.secrets.of_job(job)
        command = command_line(composed.flags, composed.overrides, self.secrets, composed.command)
        blank = blank_result(as_asked(job, composed.job), name, overrides, command, skip)
        blank = blank.with_warnings(warnings)
        directory = RunDirectory(composed.directory)
        planned = PlannedJob(job, directory, blank, duplicate_of, self._is_paired, secrets=secrets)
        if planned.runs and not self._is_paired:
            self._by_identity[key] = planned
        return planned


def resolved(
    job: Job,
    resolve: Callable[[Job], Resolved],
    overridden: Collection[str],
    ask: Callable[..., Any] = ask_torch,
) -> Resolved:
    """Raises Conflict if the job cannot run."""

    def checked(job: Job) -> Resolved:
        job, warnings = resolve(job)
        return job, warnings + check_job(job, overridden)

    found = checked(job)
    if not reads_tokens(found[0], ask):
        sizes = {job.model.size: updated(job.model.preset, _NO_SEQUENCES)}
        found = checked(updated(job, {"model.sizes": sizes}))
    return found


def as_asked(job: Job, composed: Job) -> Job:
    """The resolved job, with train.batch_size=max put back if the user asked for that."""
    return updated(job, LARGEST_BATCH) if composed.wants_largest_batch else job


def command_line(
    flags: Iterable[str], overrides: Iterable[str], secrets: SecretVariables, command: list[str]
) -> str:
    typed = (secrets.in_override(shown_override(each)) for each in overrides)
    line = shlex.join(["expbench", *flags, *typed])
    return f"{line} -- {secrets.in_command(command)}" if command else line


def blank_result(
    job: Job, name: str, overrides: dict[str, str], command: str, skip: str | None = None
) -> Result:
    tuned = [] if skip else tuned_defaults(job)
    return Result(
        status="skipped" if skip else "pending",
        error=Error(None, skip) if skip else None,
        name=name,
        overrides=overrides,
        command=command,
        config=as_dict(without_secrets(job)),
        revision=Revision(job.revision, *subject_and_depth(job)) if job.revision else None,
        sequential=job.is_adaptive,
        tuned_defaults=tuned,
        notes=[TUNED_NOTE] if tuned else [],
    )
