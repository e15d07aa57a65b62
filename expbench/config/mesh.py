"""Sharing out a job's ranks among the axes of its mesh, and its batch among those."""

import math

from expbench.config.errors import Conflict
from expbench.config.keys import updated
from expbench.config.schema import ONE_STAGE_SCHEDULES, Job, Parallelism

_MICROBATCHES_PER_RANK = 4  # by default; the bubble is then under a fifth of the step


def fewest_ranks(options: Parallelism) -> int:
    """The smallest world in which every axis communicates."""
    axes = [2 if degree == "auto" else int(degree) for degree in (options.tp, options.pp)]
    data = {"none": 1, "fsdp": 2 * options.replicate}.get(options.data, 2)
    return math.prod(axes) * data


def has_open_axis(options: Parallelism) -> bool:
    return options.data != "none" or "auto" in (options.tp, options.pp)


def with_axes(job: Job) -> Job:
    options = job.parallelism
    axes = {"tp": options.tp, "pp": options.pp}
    if options.data == "fsdp":
        axes["replicate"] = options.replicate
    open_axes = [name for name, degree in axes.items() if degree == "auto"]
    if len(open_axes) > 1:
        raise Conflict("parallelism.tp and parallelism.pp cannot both be auto: set one of them.")

    fixed = {name: degree for name, degree in axes.items() if isinstance(degree, int)}
    taken = math.prod(fixed.values())
    if job.ranks % taken or (open_axes and job.ranks == taken):
        product = " x ".join(f"parallelism.{name}={n}" for name, n in fixed.items() if n > 1)
        why = f"splits a model among {2 * taken} ranks or more" if open_axes else ""
        raise Conflict(
            f"parallelism={options.name} {why or f'needs a multiple of {product}'}, but "
            f"world_size={job.ranks}: use world_size={fewest_ranks(options)}."
        )
    job = updated(job, {f"parallelism.{name}": job.ranks // taken for name in open_axes})
    if job.pipeline_ranks > 1 and options.stages_per_rank is None:
        stages = 1 if options.schedule in ONE_STAGE_SCHEDULES else 2
        job = updated(job, {"parallelism.stages_per_rank": stages})
    return job


def with_batch(job: Job) -> Job:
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
                f"ranks: use {round_up(total, replicas)}, or another world_size."
            )
        batch_size = total // replicas
    batch_size = batch_size or round_up(shape.batch_size, job.pipeline_ranks)

    microbatches = train.microbatches or _default_microbatches(batch_size, job.pipeline_ranks)
    if batch_size % microbatches:
        fitting = round_up(batch_size, microbatches)
        mend = f"global_batch_size={fitting * replicas}" if total else f"batch_size={fitting}"
        raise Conflict(
            f"A rank's batch of {batch_size} does not divide into "
            f"train.microbatches={microbatches}: use train.{mend}."
        )
    return updated(
        job,
        {
            "train.batch_size": batch_size,
            "train.global_batch_size": batch_size * replicas,
            "train.microbatches": microbatches,
            "train.seq_len": train.seq_len or shape.seq_len,
        },
    )


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _default_microbatches(batch_size: int, ranks: int) -> int:
    """For a pipeline, a count that every schedule takes, so that they can be compared."""
    if ranks == 1:
        return 1
    counts = range(ranks, _MICROBATCHES_PER_RANK * ranks + 1, ranks)
    return max((count for count in counts if batch_size % count == 0), default=ranks)
