"""Finding and decoding trace files."""

import codecs
import gzip
import re
import zlib
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from expbench.config.errors import ConfigError

MAX_BYTES = 2 << 30  # as stored, and again once decompressed
MERGED_KEY = "mergedRanks"
_CHUNK_BYTES = 1 << 20
_JSON_START = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*[\[{]")

Trace = TypeVar("Trace")


class Event(msgspec.Struct, gc=False):
    """What is not named here is skipped unread, which is where the speed comes from."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0.0
    dur: float = 0.0
    args: msgspec.Raw = msgspec.Raw(b"{}")

    @property
    def end(self) -> float:
        return self.ts + self.dur

    def arguments(self) -> dict[str, Any]:
        found = msgspec.json.decode(self.args)
        return found if isinstance(found, dict) else {}


class Group(msgspec.Struct):
    pg_size: int | None = None


class DistributedInfo(msgspec.Struct):
    rank: int | None = None
    world_size: int | None = None
    pg_config: list[Group] | dict[str, Any] = []


class TraceFile(msgspec.Struct, rename={"merged_ranks": MERGED_KEY}):
    traceEvents: list[Event] | None = None
    distributedInfo: DistributedInfo | None = None
    merged_ranks: list[int] | None = None


def trace_files(path: Path) -> list[Path]:
    if not path.exists():
        raise ConfigError(
            f"There is no {path}: name a run directory, a folder of traces or a trace."
        )
    if not path.is_dir():
        return [path]
    folder = path / "traces" if (path / "traces").is_dir() else path
    if folder == path and any((path / name).exists() for name in ("manifest.json", "job.yaml")):
        traced = min(path.glob("*/traces"), default=None)
        raise ConfigError(
            f"{path} is a sweep: name the folder of one job, such as {traced.parent}."
            if traced
            else f"{path} has no traces: run it with profiler=trace."
        )
    files = [
        file
        for file in sorted(folder.iterdir())
        if file.suffix.lower() in (".json", ".gz") and file.name[0] != "." and file.is_file()
    ]
    if not files:
        raise ConfigError(f"{folder} holds no .json or .json.gz file: name a folder of traces.")
    return files


def decode(file: Path, kind: type[Trace]) -> Trace:
    data = _content(file)
    if data[:64].lstrip().startswith(b"["):  # the format allows the events alone
        data = b'{"traceEvents":' + data + b"}"
    try:
        return msgspec.json.decode(data, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{file} is not a PyTorch profiler trace: {error}.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"{file} is cut short or damaged ({error}): record it again.") from None


def _content(file: Path) -> bytes | bytearray:
    too_large = ConfigError(f"{file} is over the {MAX_BYTES >> 30} GiB limit: trace fewer steps.")
    data = bytearray()
    try:
        if file.stat().st_size > MAX_BYTES:
            raise too_large
        with file.open("rb") as stored:
            stream = gzip.GzipFile(fileobj=stored) if stored.peek(2)[:2] == b"\x1f\x8b" else stored
            while chunk := stream.read(_CHUNK_BYTES):
                if not data and not _JSON_START.match(chunk):
                    raise ConfigError(f"{file} is not a PyTorch profiler trace: it holds no JSON.")
                if len(data) + len(chunk) > MAX_BYTES:
                    raise too_large
                data += chunk
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ConfigError(f"{file} is cut short or damaged ({error}): copy it again.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from None
    if not data:
        raise ConfigError(f"{file} is empty: record it again.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace").encode()
    # Kineto copies names as they are, whether or not they are UTF-8.
    return data if data.isascii() else data.decode("utf-8-sig", errors="replace").encode()
