"""What makes a CPU rank faster than a plain script. Each is a setting, and is recorded."""

import ctypes
import os
import platform

from expbench.config.machine import cpus_by_core
from expbench.config.schema import Job
from expbench.results.messages import Start

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's malloc.h


def tune(job: Job, start: Start, rank: int) -> list[str]:
    """Returns the settings that could be applied here."""
    if job.device != "cpu":
        return []
    applied = {
        "pin_cores": job.cluster.pin_cores and _pin_cores(start, rank),
        "keep_memory": job.cluster.keep_memory and keep_memory(),
        "polite_threads": job.cluster.polite_threads and _polite_threads(),
    }
    return [name for name, is_applied in applied.items() if is_applied]


def _pin_cores(start: Start, rank: int) -> bool:
    """Only if the ranks fill the machine: two half-size jobs would choose the same cores."""
    cores, ranks = cpus_by_core(), start.ranks_on_host
    is_full = 1 < len(ranks) == start.ranks_on_cpus and len(ranks) * start.threads == len(cores)
    if not (is_full and hasattr(os, "sched_setaffinity")):
        return False
    first = ranks.index(rank) * start.threads
    os.sched_setaffinity(0, [cpu for core in cores[first : first + start.threads] for cpu in core])
    return True


def keep_memory() -> bool:
    """glibc gives large blocks back at once, so every step would fault its tensors in anew."""
    has_own_tuning = any(
        name.startswith("MALLOC_") and name != "MALLOC_ARENA_MAX" for name in os.environ
    )
    if (
        platform.libc_ver()[0] != "glibc"
        or has_own_tuning
        or "malloc" in os.environ.get("LD_PRELOAD", "")
    ):
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1))


def _polite_threads() -> bool:
    """Under SCHED_BATCH a thread that wakes does not preempt the one that is running.

    gloo's network thread otherwise preempts the holder of a connection's lock, and then spins on
    that lock for the rest of its time slice.
    """
    if not hasattr(os, "SCHED_BATCH") or os.sched_getscheduler(0) != os.SCHED_OTHER:
        return False
    try:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    except OSError:  # some sandboxes forbid it
        return False
    return True
