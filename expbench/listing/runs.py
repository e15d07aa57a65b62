"""Finding the folders of past commands, and describing each in one row."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name

from expbench.config.errors import ConfigError
from expbench.listing.glance import JobGlance, read_jobs, read_manifest
from expbench.results.manifest import MANIFEST, WATCH_MANIFEST, RootDirectory
from expbench.results.schema import FINISHED, OPEN
from expbench.results.units import figure

DEFAULT_FOLDER = "outputs"


@dataclass(kw_only=True)
class Run:
    """docs/reports.md describes every field."""

    folder: str
    started_at: float
    kind: str
    command: str
    commit: str | None = None
    has_uncommitted_changes: bool | None = None
    status: str
    jobs: dict[str, int] = field(default_factory=dict)  # how many have each status
    headline: str = ""
    job: str | None = None  # the one that the figures are of
    step_ms: float | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None

    def take_figures(self, job: JobGlance, lead: str = "") -> None:
        self.job, self.step_ms = job.name, job.mean_ms
        self.samples_per_s, self.tokens_per_s = job.rate("samples"), job.rate("tokens")
        self.describe_speed(lead)

    def describe_speed(self, lead: str = "") -> None:
        figures = self.tokens_per_s, self.samples_per_s, self.step_ms
        for value, unit in zip(figures, ("tokens/s", "samples/s", "ms a step"), strict=True):
            if value:
                self.headline = f"{lead}{figure(value)} {unit}"
                return


# What a kind of command has to say instead of its fastest job. Named, so as to be imported on use.
_CONCLUDED_BY = {"tune": "expbench.tune.listed:conclude", "ab": "expbench.ab.listed:conclude"}
_WATCHED = "expbench.watch.listed:describe"
Conclude = Callable[[Run, Path, list[JobGlance]], None]


def run_folders(folder: Path | None) -> list[Path]:
    """By default, those under outputs/ and directly in the working folder, which may hold data."""
    if folder is None:
        named = (Path(name) for name in os.listdir() if name != DEFAULT_FOLDER)  # noqa: PTH208
        return [*filter(_holds_a_run, named), *_walk(DEFAULT_FOLDER)]
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder: name one that holds runs, such as outputs.")
    return list(_walk(folder))


def _holds_a_run(folder: Path) -> bool:
    return any(os.access(folder / name, os.F_OK) for name in (MANIFEST, WATCH_MANIFEST))


def _walk(folder: Path | str) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        if MANIFEST in files or WATCH_MANIFEST in files:
            folders.clear()
            yield Path(parent)
        else:
            folders[:] = [name for name in folders if not name.startswith(".")]


def read_runs(folders: list[Path]) -> tuple[list[Run], list[str]]:
    """The runs, newest first, and a sentence on each that cannot be read."""
    runs, problems = [], []
    for folder in folders:
        try:
            is_watched = os.access(folder / WATCH_MANIFEST, os.F_OK)
            if run := resolve_name(_WATCHED)(folder) if is_watched else _measured(folder):
                runs.append(run)
        except ConfigError as error:
            problems.append(str(error))
        except OSError as error:
            problems.append(f"Cannot read {error.filename}: {error.strerror}.")
    return sorted(runs, key=lambda run: -run.started_at), problems


def _measured(folder: Path) -> Run | None:
    if (manifest := read_manifest(folder)) is None:
        return None
    jobs = read_jobs(folder, manifest)
    starts = (job.launches[0].started_at for job in jobs if job.launches)
    origin, counts = manifest.origin, Counter(job.status for job in jobs)
    started_at = origin.started_at if origin else min(starts, default=None)
    run = Run(
        folder=str(folder),
        started_at=started_at or (folder / MANIFEST).stat().st_mtime,
        kind="run" if [x.folder for x in manifest.entries] == ["."] else manifest.kind,
        command=origin.command if origin else _from_jobs(jobs),
        status=_status(folder, counts),
        jobs=dict(counts),
    )
    for environment in [job.environment for job in jobs if job.environment][-1:]:
        run.commit, run.has_uncommitted_changes = environment.git_commit, environment.git_dirty
    if run.kind in _CONCLUDED_BY:
        conclude: Conclude = resolve_name(_CONCLUDED_BY[run.kind])
        conclude(run, folder, jobs)
    elif timed := [job for job in jobs if job.is_timed]:
        unit = "tokens" if all(job.rate("tokens") for job in timed) else "samples"
        best = max(timed, key=lambda job: job.rate(unit) or 0)
        run.take_figures(best, "up to " if len(timed) > 1 else "")
    return run


def _from_jobs(jobs: list[JobGlance]) -> str:
    """Where the manifest does not have the command."""
    command = next((job.command for job in jobs), "")
    return f"first job: {command}" if command and len(jobs) > 1 else command


def _status(folder: Path, counts: Counter[str]) -> str:
    if counts.keys() & set(OPEN):
        return unfinished_status(folder)
    failures = (status for status, _ in counts.most_common() if status not in FINISHED)
    return next(failures, "ok")


def unfinished_status(folder: Path) -> str:
    with suppress(OSError):
        if RootDirectory(folder).is_held():
            return "running"
    return "submitted" if any(folder.glob("slurm/[!.]*.json")) else "interrupted"
