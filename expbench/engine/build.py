"""Putting a job's step together: workload, precision, compilation, parallelism, optimizer."""

import random
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import nn

from expbench.config.references import load_reference
from expbench.config.schema import Job, Train
from expbench.engine import precision
from expbench.engine.compile import Compilation
from expbench.engine.optimizer import build_parallel_optimizer
from expbench.engine.step import TrainStep
from expbench.models.batches import Batch, rank_microbatches, replica_seed
from expbench.models.blocks import block_names
from expbench.models.nested import tensors_in
from expbench.models.workload import Workload, WorkloadError
from expbench.parallel.apply import Parallelizer
from expbench.parallel.fsdp import mixed_dtypes
from expbench.parallel.mesh import Mesh
from expbench.results.schema import PipelinePlan

_UNDONE = "The model's code changes torch's {}. That was undone: set {} instead."


def build_workload(job: Job) -> Workload:
    seed_all(job.train.seed)  # every rank builds the same weights
    precision.set_tf32(job)
    threads, switches = torch.get_num_threads(), precision.tf32_switches(job)
    workload: Workload = load_reference(job.model.builder)(job)
    # Training scripts often set these as they are imported, and results would then name others.
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
        workload.caveats.append(_UNDONE.format("thread count", "cluster.threads_per_rank"))
    if precision.tf32_switches(job) != switches:
        workload.caveats.append(_UNDONE.format("precision of fp32 products", "train.tf32"))
    precision.set_tf32(job)

    if not any(parameter.requires_grad for parameter in workload.module.parameters()):
        raise WorkloadError("The model has no parameter that requires a gradient: nothing trains.")
    if dtype := precision.storage_dtype(job):
        _cast(workload.module, dtype)
        if isinstance(workload.loss, nn.Module):
            _cast(workload.loss, dtype)
    return workload


def build_step(
    workload: Workload, job: Job, mesh: Mesh, compilation: Compilation, plan: PipelinePlan | None
) -> tuple[TrainStep, list[str]]:
    """The step, and warnings about settings that this workload leaves without effect."""
    blocks = block_names(workload)
    batches = placed_batches(workload, job, mesh.replica, mesh.device)
    if job.parallelism.shards_parameters and (dtype := mixed_dtypes(job.parallelism)[0]):
        batches = [Batch(precision.place(x, mesh.device, dtype), y) for x, y in batches]
    if isinstance(workload.loss, nn.Module):
        workload.loss.to(mesh.device)
    scaler = precision.gradient_scaler(job, workload.module, mesh.device)

    parallelizer = Parallelizer(workload, blocks, job, mesh, compilation.apply)
    if mesh.pipeline is None:
        model = parallelizer.whole_model()
    else:
        model = parallelizer.pipeline(batches, partial(precision.autocast, job), plan)
    parameters = [parameter for parameter in model.module.parameters() if parameter.requires_grad]
    seed_all(replica_seed(job, mesh.replica))  # dropout differs between replicas, as the data does

    inputs = tensors_in([batch.inputs for batch in batches]) if job.train.allreduce_input else []
    step = TrainStep(
        job=job,
        workload=workload,
        model=model,
        parameters=parameters,
        microbatches=batches,
        optimizer=build_parallel_optimizer(workload, parameters, job, mesh),
        scaler=scaler,
        input_copy=torch.cat([tensor.detach().flatten() for tensor in inputs]) if inputs else None,
    )
    return step, list(_warnings(workload, blocks, job))


def placed_batches(workload: Workload, job: Job, replica: int, device: torch.device) -> list[Batch]:
    seed_all(replica_seed(job, replica))  # for a batch function that leaves its generator unused
    batches = rank_microbatches(workload, job, replica)
    return [precision.place(batch, device, precision.storage_dtype(job)) for batch in batches]


def _warnings(workload: Workload, blocks: list[str], job: Job) -> Iterator[str]:
    options = job.parallelism
    if not blocks and options.gathers_in_hooks and options.wrap == "blocks":
        yield (
            "No repeated blocks were found, so FSDP gathers the whole model at once and saves "
            "little memory. Name them in Workload.blocks."
        )
    if not blocks and options.checkpointing:
        yield (
            "parallelism.checkpointing has no effect: no repeated blocks were found. "
            "Name them in Workload.blocks."
        )
    if not workload.module.training:
        yield "The model is in eval mode and was measured so. Call .train() if that is not meant."
    if workload.optimizer and job.train.optimizer != "none":
        for name in ("optimizer", "lr", "fused_optimizer"):
            if getattr(job.train, name) != getattr(Train(), name):
                yield f"train.{name} has no effect: the workload brings its own optimizer."


def _cast(model: nn.Module, dtype: torch.dtype) -> None:
    """`Module.to(dtype)` would also cast complex buffers, such as rotary tables, to real ones."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
