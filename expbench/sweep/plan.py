"""Deciding, before anything starts, what each job of a sweep will be and whether it runs."""

import shlex
from dataclasses import dataclass
from pathlib import Path

import msgspec

from expbench.clusters.base import Cluster
from expbench.config.compose import Composed
from expbench.config.effects import identity, ignored_setting_warnings
from expbench.config.errors import ConfigError, Conflict
from expbench.config.keys import parse_override, shown_override, updated, without_secrets
from expbench.config.schema import Job
from expbench.report.wandb import require_wandb
from expbench.results.directory import RunDirectory
from expbench.results.manifest import Root
from expbench.results.schema import Error, Result
from expbench.sweep.preflight import check_backend, reads_tokens

_NO_SEQUENCES = {"cpu.seq_len": None, "accelerator.seq_len": None}


@dataclass
class PlannedJob:
    job: Job
    directory: RunDirectory
    blank: Result  # what is known without a launch; `pending` or `skipped`
    twin: "PlannedJob | None" = None

    @property
    def runs(self) -> bool:
        return self.blank.status == "pending"

    def result(self) -> Result:
        """As it stands on disk."""
        return self.directory.read_result() if self.directory.result_file.exists() else self.blank


def planned_jobs(root: Root) -> list[PlannedJob]:
    entries = root.read_manifest().entries
    return [PlannedJob(entry.job, root.directory(entry), entry.blank) for entry in entries]


class Planner:
    """Remembers the jobs that it has planned, since a sweeper may send them in several batches."""

    def __init__(self) -> None:
        self._by_identity: dict[str, PlannedJob] = {}
        self._directories: set[Path] = set()

    def plan(self, composed: Composed, name: str, cluster: Cluster) -> PlannedJob:
        if composed.directory in self._directories:
            raise ConfigError(
                f"Two jobs would share {composed.directory}: "
                "put ${hydra.job.num} in hydra.sweep.subdir."
            )
        self._directories.add(composed.directory)

        job, skip, twin = composed.job, None, None
        warnings: list[str] = []
        overrides = dict(map(parse_override, composed.overrides))
        check_backend(job)
        if job.wandb.project:
            require_wandb()
        try:
            job, warnings = _resolved(job, cluster)
        except Conflict as conflict:
            skip = str(conflict)
        else:
            warnings += ignored_setting_warnings(job, overrides)
            if twin := self._by_identity.get(identity(job)):
                skip = f"Same as job {twin.blank.name} in every setting that takes effect."

        blank = Result(
            status="skipped" if skip else "pending",
            error=Error(None, skip) if skip else None,
            name=name,
            overrides=overrides,
            command=shlex.join(
                ["expbench", *composed.flags, *map(shown_override, composed.overrides)]
            ),
            config=msgspec.to_builtins(without_secrets(job)),
            warnings=warnings,
        )
        planned = PlannedJob(job, RunDirectory(composed.directory), blank, twin)
        if planned.runs:
            self._by_identity[identity(job)] = planned
        return planned


def _resolved(job: Job, cluster: Cluster) -> tuple[Job, list[str]]:
    resolved = cluster.resolve(job)
    if not reads_tokens(resolved[0]):
        sizes = {job.model.size: updated(job.model.preset, _NO_SEQUENCES)}
        resolved = cluster.resolve(updated(job, {"model.sizes": sizes}))
    return resolved
