"""Filling in what a job leaves open, from the hardware that it will run on."""

from dataclasses import dataclass

from expbench.config.conflicts import check_conflicts
from expbench.config.errors import Conflict
from expbench.config.keys import updated
from expbench.config.schema import Job

_DEFAULT_CPU_RANKS = 2  # the fewest that communicate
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
    job = _with_batch(_with_ranks(job, hardware))
    job = _with_threads(job, hardware)
    job, graphs_off = _without_unusable_cuda_graphs(job)
    check_conflicts(job)
    return job, [warning for warning in (graphs_off, _oversubscription(job, hardware)) if warning]


def _with_ranks(job: Job, hardware: Hardware) -> Job:
    device = (hardware.accelerator or "cpu") if job.device == "auto" else job.device
    if device not in ("cpu", hardware.accelerator):
        raise Conflict(
            f"device={device}, but no {device} GPU is visible here: "
            f"use device={hardware.accelerator or 'cpu'}."
        )

    ranks = job.world_size
    if not isinstance(ranks, int):
        available = _DEFAULT_CPU_RANKS if device == "cpu" else hardware.accelerators
        ranks = 1 if job.parallelism.data == "none" else available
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


def _with_batch(job: Job) -> Job:
    train, replicas = job.train, job.data_parallel_ranks
    shape = job.model.preset.cpu if job.device == "cpu" else job.model.preset.accelerator
    batch_size = train.batch_size

    if total := train.global_batch_size:
        if batch_size and batch_size * replicas != total:
            raise Conflict(
                f"train.batch_size={batch_size} on {replicas} data-parallel ranks is not "
                f"train.global_batch_size={total}: set only one of them."
            )
        if total % replicas:
            raise Conflict(
                f"train.global_batch_size={total} does not divide among {replicas} data-parallel "
                f"ranks: use {_round_up(total, replicas)}, or another world_size."
            )
        batch_size = total // replicas
    batch_size = batch_size or shape.batch_size

    if batch_size % train.microbatches:
        fitting = _round_up(batch_size, train.microbatches)
        mend = f"global_batch_size={fitting * replicas}" if total else f"batch_size={fitting}"
        raise Conflict(
            f"A rank's batch of {batch_size} does not divide into "
            f"train.microbatches={train.microbatches}: use train.{mend}."
        )
    return updated(
        job,
        {
            "train.batch_size": batch_size,
            "train.global_batch_size": batch_size * replicas,
            "train.seq_len": train.seq_len or shape.seq_len,
        },
    )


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


def _without_unusable_cuda_graphs(job: Job) -> tuple[Job, str | None]:
    if not job.compiler.uses_cuda_graphs:
        return job, None
    if job.parallelism.shards_parameters:
        why = "FSDP moves parameters to new addresses at every step. Use parallelism=ddp"
    elif job.device != "cuda":
        why = f"the device is {job.device}. Use device=cuda"
    elif job.train.microbatches > 1:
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


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
