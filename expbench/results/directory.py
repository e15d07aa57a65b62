"""The run directory: the only channel between driver and ranks, and the only record."""

import codecs
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from expbench.config.errors import ConfigError
from expbench.config.schema import Job
from expbench.results.samples import Launch, VerifyRecord
from expbench.results.schema import SCHEMA_VERSION, Environment, Node, Result

Record = TypeVar("Record")
MEASURED = (
    "samples",
    "traces",
    "tensorboard",
    "memory",
    "trace_merged.json.gz",
    "graph.dot",
    "graph.svg",
)
_PARTIAL = ".partial-"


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

    @property
    def traces(self) -> Path:
        return self.path / "traces"

    @property
    def merged_trace(self) -> Path:
        return self.path / "trace_merged.json.gz"

    def log_file(self, rank: int) -> Path:
        return self.path / "logs" / f"rank{rank}.log"

    def trace_file(self, rank: int) -> Path:
        return self.traces / f"rank{rank}.pt.trace.json.gz"

    def snapshot_file(self, rank: int) -> Path:
        return self.path / "memory" / f"rank{rank}.pickle"

    def record_file(self, launch: Launch, rank: int) -> Path:
        folder = launch if isinstance(launch, str) else f"launch{launch}"
        return self.path / "samples" / folder / f"rank{rank}.json"

    def node_file(self, first_rank: int) -> Path:
        return self.path / "samples" / "nodes" / f"rank{first_rank}.json"

    def start_afresh(self, job: Job, blank: Result) -> None:
        """Of an earlier try, only the logs are kept."""
        self.write_job(job)
        self.write_result(blank)
        for name in MEASURED:
            if (path := self.path / name).is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
        for partial in self.path.glob(f"{_PARTIAL}*"):
            partial.unlink(missing_ok=True)

    def write_job(self, job: Job) -> None:
        write_whole(self.job_file, msgspec.yaml.encode(job))

    def read_job(self) -> Job:
        return msgspec.yaml.decode(self.job_file.read_bytes(), type=Job)

    def write_result(self, result: Result) -> None:
        write_whole(self.result_file, msgspec.json.format(msgspec.json.encode(result)) + b"\n")

    def read_result(self) -> Result:
        try:
            content = msgspec.json.decode(
                self.result_file.read_bytes().removeprefix(codecs.BOM_UTF8), type=dict[str, Any]
            )
            if (version := content.get("schema_version")) != SCHEMA_VERSION:
                raise ConfigError(
                    f"{self.result_file} has schema version {version} and this expbench reads "
                    f"{SCHEMA_VERSION}: upgrade expbench."
                )
            result = msgspec.convert(content, Result)
            # A key that is newer than the file gets its default, which is how the job behaved.
            result.config = msgspec.to_builtins(msgspec.convert(result.config, Job))
            return result
        except (msgspec.DecodeError, RecursionError) as error:
            raise ConfigError(f"{self.result_file} is damaged: {error}.") from None

    def read_records(self, launch: int, ranks: int, kind: type[Record]) -> list[Record]:
        files = (self.record_file(launch, rank) for rank in range(ranks))
        return [msgspec.json.decode(file.read_bytes(), type=kind) for file in files]

    def read_verification(self) -> VerifyRecord | None:
        return read_if_present(self.record_file("verify", 0), VerifyRecord)

    def read_environment(self) -> Environment | None:
        if environment := read_if_present(self.environment_file, Environment):
            files = sorted(self.node_file(0).parent.glob("rank*.json"), key=natural_order)
            environment.nodes = [msgspec.json.decode(f.read_bytes(), type=Node) for f in files]
        return environment


def partial_name(name: str) -> str:
    return f"{_PARTIAL}{os.getpid()}-{name}"


@contextmanager
def replacing(path: Path, staging: Path | None = None) -> Iterator[Path]:
    """A temporary path that becomes `path` if the block ends well, and vanishes otherwise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = (staging or path.parent) / partial_name(path.name)
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    with naming(path), replacing(path) as temporary:
        temporary.write_bytes(content)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failed write, unlike a failed open, does not say which file it was."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def write_json(path: Path, record: object) -> None:
    write_whole(path, msgspec.json.encode(record))


def read_if_present(path: Path, kind: type[Record]) -> Record | None:
    return msgspec.json.decode(path.read_bytes(), type=kind) if path.exists() else None


def last_lines(log: Path) -> list[str]:
    with suppress(OSError), log.open("rb") as stream:
        stream.seek(max(0, log.stat().st_size - (1 << 16)))
        return stream.read().decode(errors="replace").splitlines()
    return []


def natural_order(path: Path) -> list[str]:
    return [part.zfill(12) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]
