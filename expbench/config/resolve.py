"""Filling in what a job leaves open, from the hardware that it will run on."""

from collections.abc import Iterator
from dataclasses import dataclass

from expbench.config.conflicts import check_conflicts
from expbench.config.errors import Conflict
from expbench.config.keys import updated
from expbench.config.mesh import fewest_ranks, has_open_axis, with_axes, with_batch
from expbench.config.schema import Job

_RANKS_PER_CPU_LIMIT = 64  # far past oversubscription: a slip that would exhaust the machine


@dataclass(frozen=True)
class Hardware:
    cores: int  # physical cores that we may use
    cpus: int  # hardware threads that we may use
    accelerator: str | None = None
    accelerators: int = 0
    requested_threads: int | None = None  # from OMP_NUM_THREADS


def resolve(job: Job, hardware: Hardware) -> tuple[Job, list[str]]:
    """The job with nothing left open, and warnings. Raises Conflict if it cannot run."""
    job = with_batch(with_axes(_with_ranks(job, hardware)))
    job = _with_threads(job, hardware)
    job, graphs_off = _without_unusable_cuda_graphs(job)
    check_conflicts(job)
    warnings = (graphs_off, _oversubscription(job, hardware), *_caveats(job))
    return job, [warning for warning in warnings if warning]


def _with_ranks(job: Job, hardware: Hardware) -> Job:
    device = (hardware.accelerator or "cpu") if job.device == "auto" else job.device
    if device not in ("cpu", hardware.accelerator):
        raise Conflict(
            f"device={device}, but no {device} GPU is visible here: "
            f"use device={hardware.accelerator or 'cpu'}."
        )

    ranks = job.world_size
    if not isinstance(ranks, int):
        takes_all = device != "cpu" and has_open_axis(job.parallelism)
        ranks = hardware.accelerators if takes_all else fewest_ranks(job.parallelism)
    if device != "cpu" and ranks > hardware.accelerators:
        raise Conflict(
            f"world_size={ranks} needs {ranks} GPUs and this machine has {hardware.accelerators}: "
            f"use world_size={hardware.accelerators} or device=cpu."
        )
    if ranks > _RANKS_PER_CPU_LIMIT * hardware.cpus:
        raise Conflict(
            f"world_size={ranks} is more than {_RANKS_PER_CPU_LIMIT} ranks for each of this "
            f"machine's {hardware.cpus} CPUs: use world_size={hardware.cores} or fewer."
        )
    return updated(job, {"device": device, "world_size": ranks})


def _with_threads(job: Job, hardware: Hardware) -> Job:
    share = max(1, hardware.cores // job.ranks)
    threads = job.cluster.threads_per_rank or hardware.requested_threads or share
    return updated(job, {"cluster.threads_per_rank": threads})


def _oversubscription(job: Job, hardware: Hardware) -> str | None:
    if job.ranks * job.threads_per_rank <= hardware.cpus:
        return None
    if job.ranks > hardware.cpus:
        mend = f"world_size={hardware.cpus}"
    else:
        mend = f"cluster.threads_per_rank={hardware.cpus // job.ranks}"
    return (
        f"The CPU is oversubscribed: {job.ranks} ranks x {job.threads_per_rank} threads on "
        f"{hardware.cpus} cores, so times include waiting for a core. Use {mend} or fewer."
    )


def _caveats(job: Job) -> Iterator[str]:
    options = job.parallelism
    if options.data == "ddp" and not options.comms:
        yield (
            "With parallelism.comms=false the ranks do not train together: read this time as a "
            "bound on the same job with parallelism.comms=true."
        )
    if options.data == "simple_fsdp" and job.compiler.backend != "inductor":
        yield (
            "SimpleFSDP gathers one parameter at a time unless inductor buckets and schedules "
            "them: use compiler=inductor for its real speed."
        )


def _without_unusable_cuda_graphs(job: Job) -> tuple[Job, str | None]:
    if not job.compiler.uses_cuda_graphs:
        return job, None
    if job.parallelism.shards_parameters:
        why = "FSDP moves parameters to new addresses at every step. Use parallelism=ddp"
    elif job.device != "cuda":
        why = f"the device is {job.device}. Use device=cuda"
    elif job.microbatches > 1:
        why = "a replay overwrites the gradients being accumulated. Use train.microbatches=1"
    else:
        return job, None

    if job.compiler.backend == "cudagraphs":
        key, value = "compiler.backend", "aot_eager"
    elif job.compiler.mode == "max-autotune":
        key, value = "compiler.mode", "max-autotune-no-cudagraphs"
    else:
        key, value = "compiler.mode", "default"
    warning = f"CUDA graphs are turned off, leaving {key}={value}: {why} to measure them."
    return updated(job, {key: value}), warning
