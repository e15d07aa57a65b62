"""A rank's process: joining the others, measuring, and leaving a record however it ends."""

import ctypes
import faulthandler
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from expbench.config.schema import Job
from expbench.engine.failures import describe_exception
from expbench.results.directory import RunDirectory, write_json
from expbench.results.samples import LaunchRequest

if TYPE_CHECKING:
    import torch

_PR_SET_PDEATHSIG = 1  # linux/prctl.h


@dataclass(frozen=True)
class Seat:
    """What the runner tells a rank about its place."""

    rank: int
    local_rank: int
    local_ranks: int
    address: tuple[str, int]  # of the store
    listener: socket.socket | None  # rank 0 serves the store on it
    compile_cache: Path
    start_method: str
    runner_pid: int


def main(request: LaunchRequest, seat: Seat) -> NoReturn:
    directory = RunDirectory(Path(request.directory))
    status = 1
    try:
        _detach(seat.runner_pid, directory.log_file(seat.rank))
        name = "Verification" if request.launch == "verify" else f"Launch {request.launch + 1}"
        print(f"{name}, rank {seat.rank}, process {os.getpid()}")
        _run(request, seat, directory)
        status = 0
    except BaseException as error:
        failure = describe_exception(error, seat.rank)
        traceback.print_exc()
        write_json(directory.failure_file(request.launch, seat.rank), failure)
    finally:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)  # tearing down DDP and its process group can deadlock


def _run(request: LaunchRequest, seat: Seat, directory: RunDirectory) -> None:
    # Imported here so that a spawned rank logs a broken installation like any other failure.
    import torch.distributed as dist

    from expbench.engine.environment import describe_environment
    from expbench.engine.internals import use_compile_cache
    from expbench.engine.measure import measure
    from expbench.engine.verify import verify

    job = directory.read_job()
    use_compile_cache(seat.compile_cache)
    device = _join(job, seat)
    if seat.rank == 0 and request.launch in (0, "verify"):
        write_json(directory.environment_file, describe_environment(job, device, seat.start_method))
    record = (
        verify(job, device)
        if request.launch == "verify"
        else measure(job, request, directory, device)
    )
    write_json(directory.record_file(request.launch, seat.rank), record)
    # Nobody leaves while a peer still needs them. Whoever is first out closes its connections on
    # the rest, whose records are safe by then.
    with suppress(RuntimeError):
        dist.barrier()


def _join(job: Job, seat: Seat) -> "torch.device":
    import torch
    import torch.distributed as dist

    host, port = seat.address
    os.environ.update(
        RANK=str(seat.rank),
        LOCAL_RANK=str(seat.local_rank),
        WORLD_SIZE=str(job.ranks),
        LOCAL_WORLD_SIZE=str(seat.local_ranks),
        MASTER_ADDR=host,
        MASTER_PORT=str(port),
    )
    torch.set_num_threads(job.threads_per_rank)
    device = torch.device("cpu")
    if job.device != "cpu":
        device = torch.device(job.device, seat.local_rank)
        torch.accelerator.set_device_index(device)

    timeout = timedelta(seconds=job.cluster.startup_timeout_s)
    store = dist.TCPStore(
        host,
        port,
        job.ranks,
        is_master=seat.listener is not None,
        timeout=timeout,
        master_listen_fd=seat.listener.detach() if seat.listener else None,
    )
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        store=store,
        rank=seat.rank,
        world_size=job.ranks,
        timeout=timeout,
        device_id=None if device.type == "cpu" else device,
    )
    return device


def _detach(runner_pid: int, log_file: Path) -> None:
    """Own a process group, so that the runner can end all we start, and die with the runner."""
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != runner_pid:
        os._exit(1)

    log_file.parent.mkdir(exist_ok=True)
    with log_file.open("ab") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    faulthandler.enable()
