"""Filling in what a job leaves open, from the hardware that it will run on."""

from collections.abc import Iterator

from expbench.config.conflicts import check_conflicts
from expbench.config.errors import Conflict
from expbench.config.keys import updated
from expbench.config.machine import Hardware
from expbench.config.mesh import fewest_ranks, has_open_axis, with_axes, with_batch
from expbench.config.schema import Job

_RANKS_PER_CPU_LIMIT = 64  # far past oversubscription: a slip that would exhaust the machine


def resolve(job: Job, hardware: Hardware) -> tuple[Job, list[str]]:
    """The job with nothing left open, and warnings. Raises Conflict if it cannot run."""
    job, warnings = complete(
        _with_threads(_with_ranks(with_device(job, hardware), hardware), hardware)
    )
    crowding = oversubscription(job.ranks, job.threads_per_rank, hardware.cpus, "world_size")
    return job, [*warnings, *crowding]


def complete(job: Job) -> tuple[Job, list[str]]:
    """The same, once the device and the world size are known. Threads may stay open."""
    job, graphs_off = _without_unusable_cuda_graphs(with_batch(with_axes(job)))
    check_conflicts(job)
    return job, [*filter(None, [graphs_off]), *_caveats(job)]


def with_device(job: Job, hardware: Hardware) -> Job:
    device = (hardware.accelerator or "cpu") if job.device == "auto" else job.device
    if device not in ("cpu", hardware.accelerator):
        raise Conflict(
            f"device={device}, but no {device} GPU is visible here: "
            f"use device={hardware.accelerator or 'cpu'}."
        )
    return updated(job, {"device": device})


def _with_ranks(job: Job, hardware: Hardware) -> Job:
    device, ranks = job.device, job.world_size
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
    return updated(job, {"world_size": ranks})


def _with_threads(job: Job, hardware: Hardware) -> Job:
    return updated(job, {"cluster.threads_per_rank": threads_for(job, job.ranks, hardware)})


def threads_for(job: Job, ranks: int, hardware: Hardware) -> int:
    """For each of the `ranks` that share this hardware."""
    share = max(1, hardware.cores // ranks)
    if job.cluster.name == "slurm":
        share = min(share, job.cluster.cpus_per_rank or share)
    return job.cluster.threads_per_rank or hardware.requested_threads or share


def oversubscription(ranks: int, threads: int, cpus: int, ranks_key: str) -> Iterator[str]:
    if ranks * threads > cpus:
        mend = (
            f"{ranks_key}={cpus}" if ranks > cpus else f"cluster.threads_per_rank={cpus // ranks}"
        )
        yield (
            f"The CPU is oversubscribed: {ranks} ranks x {threads} threads on {cpus} cores, so "
            f"times include waiting for a core. Use {mend} or fewer."
        )


def _caveats(job: Job) -> Iterator[str]:
    options, profiler = job.parallelism, job.profiler
    if profiler.trace and not profiler.ranks and job.ranks > profiler.max_ranks:
        yield (
            f"Only the first {profiler.max_ranks} of {job.ranks} ranks are traced, so a straggler "
            "may be missed. Raise profiler.max_ranks, or name them in profiler.ranks."
        )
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
