"""Recognizing memory snapshots, and loading one as data."""

import gzip
import os
import re
import zlib
from itertools import islice
from pathlib import Path
from typing import IO, Any, cast

from expbench.config.errors import ConfigError
from expbench.diagnose.hangs.files import PICKLE_START
from expbench.system.pickles import Unreadable, load_plain_pickle

MAX_BYTES = 2 << 30  # of one snapshot, both before and after decompression
MAX_SNAPSHOTS = 4096
_MAX_FILES = 100_000  # of any kind, in a folder
_MAX_COMPRESSION, _ALWAYS_ALLOWED_BYTES = 400, 64 << 20  # real snapshots shrink 10 to 100 times
_HEAD_BYTES, _CHUNK_BYTES = 1 << 14, 1 << 20
_GZIP_START = b"\x1f\x8b"
_KEYS = re.compile(rb"device_traces|segments|segment_type")
_PICKLE_NAME = re.compile(r"\.(pickle|pkl)(\.gz)?$", re.IGNORECASE)
_TRACE_NAME = re.compile(r"trace.*\.json", re.IGNORECASE)
_HOW_TO_MAKE_ONE = "write one with torch.cuda.memory._dump_snapshot"


def find_snapshots(path: Path) -> list[Path]:
    """The file itself, or those directly in the folder. Empty if it is input of another kind."""
    if not path.is_dir():
        is_pickle = _PICKLE_NAME.search(path.name) or _head(path).startswith(PICKLE_START)
        return [path] if is_pickle and path.is_file() else []
    try:
        with os.scandir(path) as entries:
            names = sorted(entry.name for entry in islice(entries, _MAX_FILES))
    except OSError:
        return []
    if "traces" in names or any(map(_TRACE_NAME.search, names)):
        return []
    files = [path / name for name in names if not name.startswith(".")]
    # A file that is named like a snapshot is one too, however damaged.
    patterns = {_without_numbers(file) for file in files if _is_snapshot(file)}
    found = [file for file in files if _without_numbers(file) in patterns and file.is_file()]
    if len(found) > MAX_SNAPSHOTS:
        raise ConfigError(f"{path} is over the limit of {MAX_SNAPSHOTS:,} snapshots: name one.")
    return found


def unpacked_size(file: Path) -> int:
    """Refuses what is too large, or no pickle, without holding it in memory."""
    stored = file.stat().st_size
    too_large = Unreadable(
        f"is over the limit of {MAX_BYTES >> 30} GiB for a snapshot: record it with fewer "
        "max_entries, or with stacks='python'"
    )
    if not stored:
        raise Unreadable(f"is empty: {_HOW_TO_MAKE_ONE}")
    if stored > MAX_BYTES:
        raise too_large
    try:
        with _opened(file) as stream:
            if stream.read(1) != PICKLE_START:
                raise Unreadable(f"is not a pickle, so not a memory snapshot: {_HOW_TO_MAKE_ONE}")
            if not isinstance(stream, gzip.GzipFile):
                return stored
            size = 1
            while chunk := stream.read(_CHUNK_BYTES):
                size += len(chunk)
                if size > MAX_BYTES:
                    raise too_large
                if size > max(_ALWAYS_ALLOWED_BYTES, _MAX_COMPRESSION * stored):
                    raise Unreadable(f"expands over {_MAX_COMPRESSION} times: gunzip it first")
            return size
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise Unreadable("is cut short or damaged") from None


def load_snapshot(file: Path) -> dict[str, Any]:
    with _opened(file) as stream:
        content = load_plain_pickle(stream)
    if isinstance(content, list):  # what torch.cuda.memory_snapshot() returns
        return {"segments": content}
    if not (isinstance(content, dict) and content.keys() & {"segments", "device_traces"}):
        raise Unreadable(f"is a pickle, but not a memory snapshot: {_HOW_TO_MAKE_ONE}")
    return content


def _opened(file: Path) -> IO[bytes]:
    with file.open("rb") as stream:
        is_compressed = stream.read(len(_GZIP_START)) == _GZIP_START
    return cast(IO[bytes], gzip.open(file)) if is_compressed else file.open("rb")


def _head(file: Path) -> bytes:
    try:
        if not file.is_file():  # a pipe can be read only once
            return b""
        with _opened(file) as stream:
            return stream.read(_HEAD_BYTES)
    except (OSError, EOFError, zlib.error):
        return b""


def _is_snapshot(file: Path) -> bool:
    head = _head(file)
    return head.startswith(PICKLE_START) and bool(_KEYS.search(head))


def _without_numbers(file: Path) -> str:
    return re.sub(r"\d+", "0", file.name)
