"""How much of this machine's CPU is ours."""

import math
import os
from pathlib import Path

_TOPOLOGY = Path("/sys/devices/system/cpu")
_CGROUP = Path("/sys/fs/cgroup")


def usable_cpus(cgroup: Path = _CGROUP) -> int:
    """Hardware threads, within our affinity mask and a container's quota."""
    return min(len(_allowed()), _quota(cgroup) or len(_allowed()))


def physical_cores(topology: Path = _TOPOLOGY) -> int:
    """Two threads of one core share its arithmetic units, so they count as one."""
    cores = {
        _read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in _allowed()
    }
    return min(len(cores), usable_cpus())


def _allowed() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _quota(cgroup: Path) -> int | None:
    version_1 = (
        f"{_read(cgroup / 'cpu/cpu.cfs_quota_us')} {_read(cgroup / 'cpu/cpu.cfs_period_us')}"
    )
    quota, _, period = (_read(cgroup / "cpu.max") or version_1).partition(" ")
    if not (quota.isdecimal() and period.isdecimal()):
        return None
    return math.ceil(int(quota) / int(period))


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
