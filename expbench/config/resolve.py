"""Filling in a job's `auto` and unset values, from the hardware that it will run on."""

from collections.abc import Iterator

from expbench.config import warnings
from expbench.config.errors import Conflict
from expbench.config.keys import updated
from expbench.config.mesh import fewest_ranks, has_open_axis, with_axes, with_batch
from expbench.config.schema import Cluster, Collectives, Job
from expbench.config.warnings import JobWarning
from expbench.system.machine import Hardware

Resolved = tuple[Job, list[JobWarning]]

_RANKS_PER_CPU_LIMIT = 64  # more is surely a typo, and would exhaust the machine
_SIZES_MB, _SIZES_TO_FILL_NVLINK_MB = Collectives().sizes_mb, (256, 1024)
# NVIDIA does not support two ranks on one GPU, and they may deadlock.
_SHARED_NCCL_TIMEOUTS_S = {"startup_timeout_s": 300.0, "step_timeout_s": 60.0}


def resolve(job: Job, hardware: Hardware) -> Resolved:
    """Resolve a job that runs on one machine. Raises Conflict if it cannot run there."""
    job = _with_ranks(with_device(job, hardware), hardware)
    if job.script.is_started_once:  # it chooses its own ranks and their threads
        return complete(job)
    threads = threads_for(job, job.processes, hardware)
    job, found = complete(updated(job, {"cluster.threads_per_rank": threads}))
    found += oversubscription(job.processes, job.threads_per_rank, hardware.cpus, "world_size")
    if job.shares_gpus:
        found.append(warnings.shared_gpus())
    return (_sharing_over_nccl(job) if job.shares_gpus_over_nccl else job), found


def _sharing_over_nccl(job: Job) -> Job:
    if job.device != "cuda":
        raise Conflict(f"NCCL does not run on {job.device}: use cluster.share_gpus=true.")
    timeouts = {
        f"cluster.{name}": seconds
        for name, seconds in _SHARED_NCCL_TIMEOUTS_S.items()
        if getattr(job.cluster, name) == getattr(Cluster(), name)
    }
    return updated(job, timeouts)


def complete(job: Job) -> Resolved:
    """Finish resolving a job whose device and world size are known. Threads may stay unset."""
    sync = job.train.sync or ("step" if job.device == "cpu" else "window")
    job = with_axes(updated(job, {"train.sync": sync}))
    has_own_gpus = job.device != "cpu" and not job.shares_gpus
    if job.task == "collectives" and has_own_gpus and job.collectives.sizes_mb == _SIZES_MB:
        job = updated(job, {"collectives.sizes_mb": [*_SIZES_MB, *_SIZES_TO_FILL_NVLINK_MB]})
    if not job.has_workload:
        return job, []
    return _without_unusable_cuda_graphs(_with_master_shards(with_batch(job)))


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
        can_use_all = device != "cpu" and has_open_axis(job.parallelism)
        ranks = hardware.accelerators if can_use_all else fewest_ranks(job.parallelism)
    if device != "cpu" and ranks > hardware.accelerators and not job.shares_gpus:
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


def threads_for(job: Job, ranks: int, hardware: Hardware) -> int:
    """The thread count of each of the `ranks` that share this hardware."""
    # torchrun gives one thread to each of several ranks.
    share = 1 if job.stock and ranks > 1 else max(1, hardware.cores // ranks)
    if job.cluster.name == "slurm":
        share = min(share, job.cluster.cpus_per_rank or share)
    return job.cluster.threads_per_rank or hardware.requested_threads or share


def oversubscription(ranks: int, threads: int, cpus: int, ranks_key: str) -> Iterator[JobWarning]:
    if ranks * threads > cpus:
        yield warnings.oversubscribed(ranks, threads, cpus, ranks_key)


def _with_master_shards(job: Job) -> Job:
    """Under FSDP, the master weights are fp32 shards that are gathered in 16 bits."""
    options, train = job.parallelism, job.train
    if not (train.master_weights and train.weights_dtype and options.shards_parameters):
        return job
    dtypes = {
        "parallelism.param_dtype": options.param_dtype or train.weights_dtype,
        "parallelism.reduce_dtype": options.reduce_dtype or "fp32",
    }
    return updated(job, dtypes)


def _without_unusable_cuda_graphs(job: Job) -> Resolved:
    if not job.compiler.uses_cuda_graphs:
        return job, []
    if job.parallelism.shards_parameters:
        reason, fix = "FSDP moves parameters to new addresses at every step", "parallelism=ddp"
    elif job.device != "cuda":
        reason, fix = f"the device is {job.device}", "device=cuda"
    elif job.dims.cp * job.dims.ep > 1:
        reason, fix = "cp and ep communicate inside each block", "parallelism=ddp"
    elif (
        "routing" in job.model.args and job.model.is_built_in and "bf16" not in job.train.precision
    ):
        reason, fix = "the experts wait for their token counts", "train.precision=bf16"
    elif job.microbatches > 1:
        reason, fix = "a replay overwrites accumulated gradients", "train.microbatches=1"
    else:
        return job, []

    if job.compiler.backend == "cudagraphs":
        key, value = "compiler.backend", "aot_eager"
    elif job.compiler.mode == "max-autotune":
        key, value = "compiler.mode", "max-autotune-no-cudagraphs"
    else:
        key, value = "compiler.mode", "default"
    return updated(job, {key: value}), [warnings.cuda_graphs_off(f"{key}={value}", reason, fix)]
