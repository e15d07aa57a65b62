"""A command's output folder: the manifest of its jobs, and the lock that its driver holds."""

import errno
import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from expbench.config.errors import ConfigError
from expbench.config.schema import Job
from expbench.results.directory import MEASURED, RunDirectory, reading, require_present, write_json
from expbench.results.migrate import kind_from_files, migrate_manifest
from expbench.results.schema import Result

MANIFEST, _LOCK, _CANCEL = "manifest.json", ".lock", ".cancel"
WATCH_MANIFEST = "watch.json"  # a watched run has this instead, and no jobs
_MARKERS = (MANIFEST, WATCH_MANIFEST, "job.yaml", "result.json", "multirun.yaml")
_TIMEOUT_S = 1.0  # `expbench status` takes the lock briefly, to test whether it is free


@dataclass
class Entry:
    folder: str  # relative to the manifest's folder
    job: Job
    blank: Result  # the result before any launch; its status is `pending` or `skipped`
    is_paired: bool = False  # it is compared with another job while both run
    is_extended: bool = False  # it keeps its earlier launches, and gets more


@dataclass
class Origin:
    started_at: float
    command: str  # as it was typed, without its secrets


@dataclass
class Manifest:
    """The list of jobs. It is written before any job's folder, so `resume` finds every job."""

    working_directory: str
    entries: list[Entry]
    kind: str  # of the command that made the folder: see sweep/kind.py
    options: dict[str, Any] = field(default_factory=dict)  # that command's own
    origin: Origin | None = None


@dataclass
class StoredKind:
    """The part of a manifest that says which command made it."""

    kind: str
    options: dict[str, Any]
    origin: Origin | None = None


@dataclass(frozen=True)
class RootDirectory:
    """The top-level folder of a sweep, or of a single job."""

    path: Path

    @classmethod
    def above(cls, directory: Path) -> "RootDirectory":
        if directory.is_dir():
            for folder in (directory, *directory.parents):
                if cls(folder).has_manifest:
                    return cls(folder)
        raise ConfigError(f"{directory} holds no run: name the folder of a run or a sweep.")

    @property
    def has_manifest(self) -> bool:
        return (self.path / MANIFEST).exists() or (self.path / WATCH_MANIFEST).exists()

    def directory(self, entry: Entry) -> RunDirectory:
        return RunDirectory(Path(os.path.normpath(self.path / entry.folder)))

    def folder(self, directory: RunDirectory) -> str:
        return os.path.relpath(directory.path, self.path)

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self.path / MANIFEST, manifest)

    def read_manifest(self) -> Manifest:
        file = self.path / MANIFEST
        with reading(file):
            content = msgspec.json.decode(file.read_bytes(), type=dict[str, Any])
            migrate_manifest(content, self.path)
            return msgspec.convert(content, Manifest)

    def read_kind(self) -> StoredKind:
        """It works without a readable manifest, which `report` and `export` do not need."""
        file = self.path / MANIFEST
        with suppress(OSError, ConfigError), reading(file):  # fast, since it skips the jobs
            return msgspec.json.decode(file.read_bytes(), type=StoredKind)
        with suppress(OSError, ConfigError):  # an earlier release's has to be migrated
            manifest = self.read_manifest()
            return StoredKind(manifest.kind, manifest.options, manifest.origin)
        return StoredKind(kind_from_files(self.path), {})

    @contextmanager
    def claimed(self, key: str) -> Iterator[None]:
        """Create and lock the folder for a new run. `key` is the setting that chose the folder."""
        refuse_used([self.path], key)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / _LOCK).touch()
        except OSError as error:
            raise ConfigError(
                f"Cannot write to {self.path} ({error.strerror}): choose another {key}."
            ) from None
        with self.held():
            refuse_used([self.path], key)
            yield

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the folder's lock. The kernel releases it when the driver exits, for any reason."""
        with (self.path / _LOCK).open("a") as lock:
            deadline = time.monotonic() + _TIMEOUT_S
            while not try_lock(lock.fileno()):
                if time.monotonic() > deadline:
                    raise ConfigError(
                        f"Another expbench is running in {self.path}: wait for it, or stop it "
                        "with `expbench cancel`."
                    )
                time.sleep(0.05)
            (self.path / _CANCEL).unlink(missing_ok=True)
            yield

    def is_held(self) -> bool:
        if not (self.path / _LOCK).exists():
            return False
        with (self.path / _LOCK).open() as lock:
            return not try_lock(lock.fileno(), fcntl.LOCK_SH)

    def ask_to_stop(self) -> None:
        """Request cancellation with a file, not a signal: the driver may be on another host."""
        (self.path / _CANCEL).touch()

    def stop_if_asked(self) -> None:
        if (self.path / _CANCEL).exists():
            raise KeyboardInterrupt
        require_present(self.path / MANIFEST)


def refuse_used(directories: Iterable[Path], key: str) -> None:
    for directory in directories:
        if any(os.path.lexists(directory / name) for name in _MARKERS):
            raise ConfigError(
                f"{directory} already holds a run: choose another {key}, or finish that one with "
                "`expbench resume`."
            )
        for name in MEASURED:  # `resume` would mistake them for its own outputs and delete them
            if os.path.lexists(directory / name):
                raise ConfigError(f"{directory / name} is in the way: choose another {key}.")


def try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)  # some file systems have no locks
    return True
