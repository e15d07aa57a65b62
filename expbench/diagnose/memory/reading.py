"""Reading snapshots under limits, and choosing the device that matters most."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec

from expbench.config.errors import ConfigError
from expbench.diagnose.hangs.files import rank_of
from expbench.diagnose.memory.device import diagnose_device
from expbench.diagnose.memory.files import load_snapshot, unpacked_size
from expbench.diagnose.memory.history import MALFORMED, Census, read_histories
from expbench.results.directory import natural_order
from expbench.results.memory import DevicePeak, MemoryDiagnosis
from expbench.system.pickles import Unreadable
from expbench.system.untrusted import read_each, set_limits

_LISTED_PROBLEMS = 8
_LARGE_BYTES = 64 << 20  # files over this are read one at a time, as each takes gigabytes


def read_snapshots(files: Sequence[Path], workers: int = 1) -> tuple[MemoryDiagnosis, list[str]]:
    """The device that ran out, or else has the highest peak; and warnings about unread files."""
    files = sorted(files, key=natural_order)
    # A folder may also hold the snapshots of one rank, at several steps.
    ranks = {file: rank_of(file) if "rank" in file.name.lower() else None for file in files}
    if any(file.stat().st_size > _LARGE_BYTES for file in files):
        workers = 1
    read = partial(_read_within_limits, ranks=len(set(ranks.values())))
    devices, problems = list[MemoryDiagnosis](), []
    for file, found in zip(files, read_each(read, files, workers), strict=True):
        if isinstance(found, Unreadable):
            problems.append(f"{file if len(files) == 1 else file.name} {found}.")
            continue
        for device in found:
            device.rank = ranks[file]
        devices += found
    if len(problems) > _LISTED_PROBLEMS:
        problems[_LISTED_PROBLEMS:] = [f"And {len(problems) - _LISTED_PROBLEMS:,} more files."]
    if not devices:
        raise ConfigError(" ".join(problems))
    return most_pressed(devices), [f"Left out: {problem}" for problem in problems]


def most_pressed(devices: Sequence[MemoryDiagnosis]) -> MemoryDiagnosis:
    chosen = max(devices, key=lambda each: (each.is_at_failure, each.ran_out, each.peak_bytes))
    chosen.devices = [
        DevicePeak(x.file, x.rank, x.device, x.peak_bytes, x.ran_out) for x in devices
    ]
    return chosen


def read_snapshot(file: Path, ranks: int = 1) -> list[MemoryDiagnosis]:
    """One for each device. Call it directly only on a file that expbench has just written."""
    snapshot = load_snapshot(file)
    try:
        census = msgspec.convert(snapshot.get("expbench"), Census | None)
        histories = list(read_histories(snapshot))
    except MALFORMED as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise Unreadable(f"is not a memory snapshot of torch 2 ({reason[:200]})") from None
    if not histories:
        raise Unreadable("shows no allocation: take the snapshot in a process that uses a GPU")
    return [diagnose_device(history, census, file.name, ranks) for history in histories]


def _read_within_limits(file: Path, ranks: int) -> list[MemoryDiagnosis]:
    set_limits(unpacked_size(file))
    return read_snapshot(file, ranks)
