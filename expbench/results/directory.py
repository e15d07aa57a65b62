"""The run directory: the only channel between driver and ranks, and the only record."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from expbench.config.errors import ConfigError
from expbench.config.schema import Job
from expbench.results.samples import Failure, Launch, RankRecord, VerifyRecord
from expbench.results.schema import SCHEMA_VERSION, Environment, Result

Record = TypeVar("Record")


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def job_file(self) -> Path:
        return self.path / "job.yaml"

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    @property
    def environment_file(self) -> Path:
        return self.path / "samples" / "environment.json"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    def log_file(self, rank: int) -> Path:
        return self.path / "logs" / f"rank{rank}.log"

    def trace_file(self, rank: int) -> Path:
        return self.path / "traces" / f"rank{rank}.pt.trace.json.gz"

    def record_file(self, launch: Launch, rank: int) -> Path:
        folder = launch if isinstance(launch, str) else f"launch{launch}"
        return self.path / "samples" / folder / f"rank{rank}.json"

    def failure_file(self, launch: Launch, rank: int) -> Path:
        return self.record_file(launch, rank).with_suffix(".failure.json")

    def write_job(self, job: Job) -> None:
        write_whole(self.job_file, msgspec.yaml.encode(job))

    def read_job(self) -> Job:
        return msgspec.yaml.decode(self.job_file.read_bytes(), type=Job)

    def write_result(self, result: Result) -> None:
        write_whole(self.result_file, msgspec.json.format(msgspec.json.encode(result)) + b"\n")

    def read_result(self) -> Result:
        try:
            content = msgspec.json.decode(self.result_file.read_bytes(), type=dict[str, Any])
            if (version := content.get("schema_version")) != SCHEMA_VERSION:
                raise ConfigError(
                    f"{self.result_file} has schema version {version} and this expbench reads "
                    f"{SCHEMA_VERSION}: upgrade expbench."
                )
            return msgspec.convert(content, Result)
        except msgspec.DecodeError as error:
            raise ConfigError(f"{self.result_file} is damaged: {error}.") from None

    def read_records(self, launch: int, ranks: int) -> list[RankRecord]:
        files = (self.record_file(launch, rank) for rank in range(ranks))
        return [msgspec.json.decode(file.read_bytes(), type=RankRecord) for file in files]

    def read_verification(self) -> VerifyRecord | None:
        return _read_if_present(self.record_file("verify", 0), VerifyRecord)

    def read_failure(self, launch: Launch, rank: int) -> Failure | None:
        return _read_if_present(self.failure_file(launch, rank), Failure)

    def read_environment(self) -> Environment | None:
        return _read_if_present(self.environment_file, Environment)


def load(directory: str | os.PathLike[str]) -> list[Result]:
    """The results under a run or sweep directory, in job order."""
    files = sorted(Path(directory).rglob("result.json"), key=_natural_order)
    if not files:
        raise ConfigError(f"There is no result.json under {directory}: name a run or sweep folder.")
    return [RunDirectory(file.parent).read_result() for file in files]


def claim(directories: Sequence[Path], marker: str, key: str) -> None:
    """Takes folders for a new run by creating `marker` in each, which only one command can do."""
    try:
        for directory in directories:
            if any((directory / name).exists() for name in _MARKERS):
                raise FileExistsError
        for directory in directories:
            directory.mkdir(parents=True, exist_ok=True)
            (directory / marker).touch(exist_ok=False)
    except OSError as error:
        if isinstance(error, FileExistsError) and directory.is_dir():
            message = f"{directory} already holds a run: choose another {key}, or remove it."
        else:
            message = f"Cannot write to {directory} ({error.strerror}): choose another {key}."
        raise ConfigError(message) from None


_MARKERS = ("job.yaml", "result.json", "multirun.yaml")


@contextmanager
def replacing(path: Path, staging: Path | None = None) -> Iterator[Path]:
    """A temporary path that becomes `path` if the block ends well, and vanishes otherwise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = (staging or path.parent) / f".partial-{os.getpid()}-{path.name}"
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def write_json(path: Path, record: object) -> None:
    write_whole(path, msgspec.json.encode(record))


def _read_if_present(path: Path, kind: type[Record]) -> Record | None:
    return msgspec.json.decode(path.read_bytes(), type=kind) if path.exists() else None


def _natural_order(path: Path) -> list[str]:
    return [part.zfill(12) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]
