"""The part of a job that its recording depends on."""

import math
from dataclasses import replace
from typing import Any

from expbench.config.keys import updated
from expbench.config.schema import Compiler, Job, Parallelism, Train
from expbench.train.parallel.dtypes import mixed_dtypes

_TRAIN_KEYS = (
    "seq_len loss_chunks mode precision master_weights tf32 attention optimizer fused_optimizer "
    "float8_recipe"
)
_COMPILER_KEYS = "backend scope activation_memory_budget"


def one_microbatch(job: Job) -> Job:
    """The smallest job whose rank 0 does the same for a microbatch. Many jobs share one."""
    dims, options = job.dims, job.parallelism
    ranks = math.lcm(dims.cp * dims.tp, dims.ep)
    size, has_dtype = job.batch_size // job.microbatches, mixed_dtypes(options)[0] is not None
    parallelism = Parallelism(
        data="fsdp" if has_dtype else "ddp",
        param_dtype=options.param_dtype if has_dtype else None,
        **{axis: getattr(dims, axis) for axis in ("tp", "cp", "ep")},
        **_chosen(options, "checkpointing sequence_parallel loss_parallel"),
    )
    train = Train(
        batch_size=size,
        global_batch_size=size * ranks // (dims.cp * dims.tp),
        microbatches=1,
        **_chosen(job.train, _TRAIN_KEYS),
    )
    model, compiler = replace(job.model, pretrained=False), _chosen(job.compiler, _COMPILER_KEYS)
    return Job(
        model, parallelism, Compiler(**compiler), train=train, world_size=ranks, device=job.device
    )


def with_stages_of(job: Job, small: Job) -> Job:
    """For a builder that chooses smaller blocks when it has to fill many stages."""
    stages = {"parallelism.pp": job.dims.pp, "world_size": small.processes * job.dims.pp}
    return updated(small, stages | {"parallelism.stages_per_rank": job.stages // job.dims.pp})


def _chosen(settings: object, names: str) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in names.split()}
