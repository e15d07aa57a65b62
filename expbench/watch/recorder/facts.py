"""What a process says about itself."""

import os
import platform
import re
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ...system.errors import is_out_of_memory
from ...system.memory import memory_limits
from ...system.secrets import Mask, secrets_in

_MAX_MESSAGE, _MAX_TRACEBACK = 2000, 20_000
_RESIDENT = re.compile(rb"\n(VmRSS|RssFile):\s+(\d+)")


def static_facts(launch: str | None) -> dict[str, Any]:
    return {
        "launch": launch,
        "host": os.uname().nodename,
        "pid": os.getpid(),
        "started_at": _started_at(),
        **dict.fromkeys(("rank", "world_size", "local_rank")),
        "torchrun_restarts": _number("TORCHELASTIC_RESTART_COUNT"),
        "slurm_restarts": _number("SLURM_RESTART_COUNT"),
        **dict.fromkeys(("device", "device_name", "device_total_bytes", "parameters", "replicas")),
        "host_limit_bytes": min(memory_limits(), default=None),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }


def rank_facts() -> dict[str, int | None]:
    """Under a launcher's launcher, such as srun around mp.spawn, only the process group knows."""
    if dist.is_available() and dist.is_initialized():
        with suppress(ValueError, RuntimeError):  # it is being destroyed
            return {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
    return {}


def launcher_facts() -> dict[str, int | None]:
    launchers = [("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    multiprocessing = sys.modules.get("multiprocessing")
    if not (multiprocessing and multiprocessing.parent_process()):  # its children all inherit these
        launchers += [
            ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
            ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
        ]
    for rank, world_size, local_rank in (map(_number, names) for names in launchers):
        if rank is not None and world_size is not None:
            return {"rank": rank, "world_size": world_size, "local_rank": local_rank}
    return {}


def error_facts(error: BaseException) -> dict[str, Any]:
    mask = Mask(secrets_in("", sys.argv), os.environ)
    return {
        "type": type(error).__name__,
        "message": mask(str(error))[:_MAX_MESSAGE],
        "traceback": mask("".join(traceback.format_exception(error)))[-_MAX_TRACEBACK:],
        "is_out_of_memory": is_out_of_memory(f"{type(error).__name__}: {error}"),
    }


def gpu_name() -> str | None:
    """For a process that ends before its first step. It never initializes CUDA."""
    with suppress(Exception):
        if torch.cuda.is_initialized():
            return torch.cuda.get_device_name()
    return None


def resident_bytes() -> float:
    """Without mapped files: a memory-mapped dataset grows as it is read, and is no leak."""
    try:
        descriptor = os.open("/proc/self/status", os.O_RDONLY)
    except OSError:
        return float("nan")
    try:
        kib = dict(_RESIDENT.findall(os.read(descriptor, 1 << 14)))
    finally:
        os.close(descriptor)
    return (float(kib.get(b"VmRSS", "nan")) - int(kib.get(b"RssFile", 0))) * 1024


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None


def _started_at() -> float:
    with suppress(OSError, ValueError, AttributeError):
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
        if age >= 0:
            return time.time() - age
    return time.time()
