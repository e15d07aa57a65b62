"""A rank's process: joining the others, measuring, and leaving a record however it ends."""

import faulthandler
import os
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from expbench.config.errors import ConfigError
from expbench.config.machine import cpu_hardware, die_with_parent
from expbench.config.network import LOOPBACK
from expbench.config.schema import Job
from expbench.engine.failures import describe_exception
from expbench.engine.pulse import Pulse
from expbench.engine.tuning import tune
from expbench.results.directory import RunDirectory, write_json
from expbench.results.messages import Done, Failure, Start

if TYPE_CHECKING:
    import torch

STACK_SIGNAL = signal.SIGUSR1


@dataclass(frozen=True)
class Seat:
    """What the runner tells a rank about its place."""

    rank: int
    local_rank: int
    start: Start
    directory: RunDirectory
    listener: socket.socket | None  # rank 0 serves the store on it
    compile_cache: Path
    start_method: str
    runner_pid: int
    pulse: Pulse
    report: Connection  # for Done or a Failure; not a file, since the disk may be the cause
    stack: Connection


def main(seat: Seat) -> NoReturn:
    outcome: Done | Failure = Done()
    try:
        _detach(seat)
        launch = seat.start.request.launch
        name = "Verification" if launch == "verify" else f"Launch {launch + 1}"
        print(f"{name}, rank {seat.rank}, process {os.getpid()}")
        _run(seat)
    except BaseException as error:
        outcome = describe_exception(error, seat.rank)
        with suppress(OSError, ValueError):
            traceback.print_exc()
        _report(seat, outcome)  # from here, where the error keeps the model and its groups alive
    _report(seat, outcome)


def _report(seat: Seat, outcome: Done | Failure) -> NoReturn:
    """And waits for the runner to end us.

    Leaving would break the connections of peers that are still at work, and tearing down DDP and
    its process group can deadlock.
    """
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    with suppress(OSError):
        seat.report.send(outcome)
    while os.getppid() == seat.runner_pid:
        time.sleep(1)
    os._exit(1)


def _run(seat: Seat) -> None:
    # Imported here so that a spawned rank logs a broken installation like any other failure.
    from expbench.engine.collectives import measure_collectives
    from expbench.engine.environment import describe_environment, describe_node
    from expbench.engine.internals.compiler import use_compile_cache
    from expbench.engine.measure import measure
    from expbench.engine.verify import verify

    directory, request = seat.directory, seat.start.request
    job = directory.read_job()
    use_compile_cache(seat.compile_cache)
    hardware = cpu_hardware(os.environ)  # before we are pinned to a part of it
    tuning = tune(job, seat.start, seat.rank)  # before any thread starts, for those inherit it
    device = _join(job, seat)
    if seat.rank == seat.start.ranks_on_host[0] and request.launch in (0, "verify"):
        write_json(directory.node_file(seat.rank), describe_node(seat.start, device, hardware))
        if seat.rank == 0:
            environment = describe_environment(job, device, hardware, seat.start_method, tuning)
            write_json(directory.environment_file, environment)
    record: object
    if job.task == "collectives":
        record = measure_collectives(job, device, seat.pulse)
    elif request.launch == "verify":
        record = verify(job, device, seat.pulse)
    else:
        record = measure(job, request, directory, device, seat.pulse)
    write_json(directory.record_file(request.launch, seat.rank), record)


def _join(job: Job, seat: Seat) -> "torch.device":
    import torch
    import torch.distributed as dist

    from expbench.engine.internals.groups import set_collective_timeout

    start, (host, port) = seat.start, seat.start.store
    variables = {"GLOO_SOCKET_IFNAME": start.interface}
    if start.interface == LOOPBACK or job.cluster.interface:  # otherwise NCCL knows best
        variables["NCCL_SOCKET_IFNAME"] = f"={start.interface}"
    os.environ.update(
        variables | job.env,
        RANK=str(seat.rank),
        LOCAL_RANK=str(seat.local_rank),
        WORLD_SIZE=str(job.ranks),
        LOCAL_WORLD_SIZE=str(len(start.ranks_on_host)),
        MASTER_ADDR=host,
        MASTER_PORT=str(port),
    )
    torch.set_num_threads(start.threads)
    device = torch.device("cpu")
    if job.device != "cpu":
        if seat.local_rank >= (visible := torch.get_device_module(job.device).device_count()):
            raise ConfigError(
                f"{start.name} shows {visible} {job.device} GPUs for {len(start.ranks_on_host)} "
                "ranks: check cluster.gpus_per_node, and that each rank sees all of a node's GPUs."
            )
        device = torch.device(job.device, seat.local_rank)
        torch.accelerator.set_device_index(device)

    timeout = timedelta(seconds=seat.pulse.collective_timeout_s())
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
    set_collective_timeout(timeout.total_seconds())
    return device


def _detach(seat: Seat) -> None:
    """Own a process group, so that the runner can end all we start, and die with the runner."""
    os.setpgid(0, 0)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    die_with_parent(signal.SIGKILL)
    if os.getppid() != seat.runner_pid:
        os._exit(1)
    faulthandler.register(STACK_SIGNAL, seat.stack.fileno())

    log_file = seat.directory.log_file(seat.rank)
    log_file.parent.mkdir(exist_ok=True)
    with log_file.open("ab") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    faulthandler.enable()
