"""A job's run directory: where each of its files is, and how they are written and read."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from expbench.config.commands import escaped, unescaped
from expbench.config.errors import ConfigError
from expbench.config.keys import as_dict, updated
from expbench.config.schema import Job
from expbench.config.text import decode_text
from expbench.config.yaml_text import to_yaml
from expbench.results.migrate import READABLE_VERSIONS, migrate_job, migrate_record, migrate_result
from expbench.results.records import Launch, VerifyRecord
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
_QUOTED_LINES, _QUOTED_WIDTH = 8, 200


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
    def samples(self) -> Path:
        return self.path / "samples"

    @property
    def environment_file(self) -> Path:
        return self.samples / "environment.json"

    @property
    def batch_search(self) -> Path:
        """Holds a run directory for each size that train.batch_size=max has tried."""
        return self.samples / "batch_search"

    @property
    def probes(self) -> Path:
        """Holds what the launches of a changed script noted in their first steps."""
        return self.samples / "probes"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def traces(self) -> Path:
        return self.path / "traces"

    @property
    def slow_step_traces(self) -> Path:
        """Not in traces/, where tools would average them with the usual steps."""
        return self.samples / "slow_step"

    @property
    def merged_trace(self) -> Path:
        return self.path / "trace_merged.json.gz"

    def log_file(self, rank: int) -> Path:
        return self.path / "logs" / f"rank{rank}.log"

    def trace_file(self, rank: int) -> Path:
        return self.traces / f"rank{rank}.pt.trace.json.gz"

    def slow_step_trace_file(self, rank: int) -> Path:
        return self.slow_step_traces / self.trace_file(rank).name

    def snapshot_file(self, rank: int) -> Path:
        return self.path / "memory" / f"rank{rank}.pickle"

    def record_file(self, launch: Launch, rank: int) -> Path:
        folder = launch if isinstance(launch, str) else f"launch{launch}"
        return self.samples / folder / f"rank{rank}.json"

    def probe_file(self, name: str) -> Path:
        return self.probes / f"{name}.json"

    def node_file(self, first_rank: int) -> Path:
        return self.samples / "nodes" / f"rank{first_rank}.json"

    def reset(self, job: Job, blank: Result) -> None:
        """Prepare for a new attempt at the job. Only the logs of an earlier attempt are kept."""
        self.write_job(job)
        self.write_result(blank)
        for name in MEASURED:
            if (path := self.path / name).is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
        for partial in self.path.glob(f"{_PARTIAL}*"):
            partial.unlink(missing_ok=True)

    def has_launch(self, launch: int, ranks: int) -> bool:
        """Whether every rank has saved its times, whatever happened afterwards."""
        return all(self.record_file(launch, rank).exists() for rank in range(ranks))

    def ranks_saved(self, launch: int) -> int:
        return next(rank for rank in count() if not self.record_file(launch, rank).exists())

    def launches_saved(self, ranks: int) -> int:
        """Counts the launches on disk. result.json may be one behind if the driver was killed."""
        return next(launch for launch in count() if not self.has_launch(launch, ranks))

    def forget_launch(self, launch: Launch) -> None:
        """Removes an earlier attempt's records, so that records of two attempts never mix."""
        shutil.rmtree(self.record_file(launch, 0).parent, ignore_errors=True)

    def write_job(self, job: Job) -> None:
        job = updated(job, {"script.command": escaped(job.script.command)})
        write_atomically(self.job_file, to_yaml(msgspec.to_builtins(job)).encode())

    def read_job(self) -> Job:
        content = msgspec.yaml.decode(self.job_file.read_bytes(), type=dict[str, Any])
        with suppress(AttributeError):  # a group is not a mapping, which `convert` reports
            migrate_job(content)
        job = msgspec.convert(content, Job)
        return updated(job, {"script.command": unescaped(job.script.command)})

    def write_result(self, result: Result) -> None:
        write_atomically(self.result_file, msgspec.json.format(msgspec.json.encode(result)) + b"\n")

    def read_result(self) -> Result:
        with reading(self.result_file):
            text = decode_text(self.result_file.read_bytes())
            content = msgspec.json.decode(text, type=dict[str, Any])
            if (version := content.get("schema_version")) not in READABLE_VERSIONS:
                raise ConfigError(
                    f"{self.result_file} has schema version {version!r} and this expbench reads "
                    f"{SCHEMA_VERSION}: upgrade expbench."
                )
            migrate_result(content)
            result = msgspec.convert(content, Result)
            # A key that is newer than the file gets its default, which is how the job behaved.
            result.config = as_dict(result.job)
            return result

    def read_records(self, launch: Launch, ranks: int, kind: type[Record]) -> list[Record]:
        files = (self.record_file(launch, rank) for rank in range(ranks))
        return [_read_record(file, kind) for file in files]

    def read_verification(self) -> VerifyRecord:
        return self.read_records("verify", 1, VerifyRecord)[0]  # it is the same on every rank

    def read_environment(self) -> Environment | None:
        if environment := read_if_present(self.environment_file, Environment):
            files = sorted(self.node_file(0).parent.glob("rank*.json"), key=natural_order)
            environment.nodes = [msgspec.json.decode(f.read_bytes(), type=Node) for f in files]
        return environment


def _read_record(file: Path, kind: type[Record]) -> Record:
    with reading(file):
        content = msgspec.json.decode(file.read_bytes())
        migrate_record(content)
        return msgspec.convert(content, kind, str_keys=True)


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turns an error in decoding, migrating or converting the file into a ConfigError."""
    try:
        yield
    except KeyError as error:
        raise ConfigError(f"{file} is damaged: it lacks {error}.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError, TypeError, AttributeError) as error:
        raise ConfigError(f"{file} is damaged: {error}.") from None


def require_present(file: Path) -> None:
    """Stops a command whose folder is gone, before later writes recreate only a part of it."""
    if not file.exists():
        raise OSError(
            f"{file.parent} was deleted or moved while its jobs ran, so they were stopped. If the "
            "command's folder is still there, or was moved, finish it with `expbench resume`."
        )


def partial_name(name: str) -> str:
    return f"{_PARTIAL}{os.getpid()}-{name}"


@contextmanager
def replacing(path: Path, staging: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` on success and deleted on error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = (staging or path.parent) / partial_name(path.name)
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with naming(path), replacing(path) as temporary:
        temporary.write_bytes(content)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add `path` to an OSError: a failed write, unlike a failed open, does not name its file."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def write_json(path: Path, record: object) -> None:
    write_atomically(path, msgspec.json.encode(record))


def read_if_present(path: Path, kind: type[Record]) -> Record | None:
    with reading(path):
        return msgspec.json.decode(path.read_bytes(), type=kind) if path.exists() else None


def last_lines(log: Path, start: int = 0, end: int | None = None) -> list[str]:
    with suppress(OSError), log.open("rb") as stream:
        end = min(end or sys.maxsize, log.stat().st_size)
        start = stream.seek(max(start, end - (1 << 16)))
        return stream.read(max(0, end - start)).decode(errors="replace").splitlines()
    return []


def quoted_last_lines(log: Path, start: int = 0, end: int | None = None) -> str:
    """The end of a log, to be added to an error message."""
    lines = [line.rstrip()[:_QUOTED_WIDTH] for line in last_lines(log, start, end) if line.strip()]
    if not lines:
        return "\n  It printed nothing."
    return "\n    ".join(["\n  Its last lines:", *lines[-_QUOTED_LINES:]])


def natural_order(path: Path) -> list[str]:
    return [part.zfill(12) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]
