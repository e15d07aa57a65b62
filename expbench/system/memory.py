"""The host's memory: its limits, what is left under them, and the kernel's kills."""

import ctypes
import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

UNSEEN_AFTER_A_KILL = (
    "A killed process cannot list its tensors. Under `ulimit -d`, set below each rank's share of "
    "that limit, the allocation fails instead, and is explained."
)
_MAPPED_FILE = re.compile(rb"(\w+)-(\w+) (?:r-..|...s)(?: +\S+){3} +/(?!dev/|memfd:|SYSV)")
_USAGE_OF_LIMIT = {resource.RLIMIT_AS: "VmSize", resource.RLIMIT_DATA: "VmData"}


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """A limit may be on any cgroup above the process's own, as Slurm's is."""
    yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # without a limit, it holds "max"
                    yield int((root / "sys/fs/cgroup" / controllers / folder / name).read_text())


def free_host_bytes() -> int | None:
    """What this process could still take, under ulimit and under the host's limits."""
    with suppress(OSError, KeyError):
        own, host = _sizes_in("/proc/self/status"), _sizes_in("/proc/meminfo")
        left = [host["MemAvailable"], min(memory_limits()) - own["VmRSS"]]
        for kind, usage in _USAGE_OF_LIMIT.items():
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                left.append(limit - own[usage])
        return max(0, min(left))
    return None


def mapped_files() -> list[tuple[int, int]]:
    """Where files are mapped shared or read-only, in order. Shared memory does not count."""
    found = []
    with suppress(OSError), Path("/proc/self/maps").open("rb") as maps:
        for line in maps:
            if entry := _MAPPED_FILE.match(line):
                found.append((int(entry[1], 16), int(entry[2], 16)))
    return found


class _HeapStatistics(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = (
        ("before", ctypes.c_size_t * 8),
        ("free_bytes", ctypes.c_size_t),
        ("after", ctypes.c_size_t),
    )


def free_heap_bytes() -> int:
    """What malloc has taken from the system, and can give out again. 0 if it does not say."""
    with suppress(AttributeError, OSError):
        statistics = ctypes.CDLL(None).mallinfo2
        statistics.restype = _HeapStatistics
        return statistics().free_bytes
    return 0


def kernel_oom_kills() -> int:
    """Since the host booted."""
    with suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return 0


def _sizes_in(file: str) -> dict[str, int]:
    found = re.findall(r"(\w+):\s+(\d+) kB", Path(file).read_text(errors="replace"))
    return {name: 1024 * int(kib) for name, kib in found}
