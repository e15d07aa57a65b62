"""Putting a job's step together: workload, precision, compilation, parallelism, optimizer."""

import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from expbench.config.references import load_reference
from expbench.config.schema import Job, Train
from expbench.engine import precision
from expbench.engine.compile import Compilation
from expbench.engine.optimizer import build_optimizer
from expbench.engine.step import TrainStep
from expbench.models.batches import rank_microbatches, replica_seed
from expbench.models.blocks import block_names
from expbench.models.workload import Workload, WorkloadError
from expbench.parallel.apply import parallelize
from expbench.parallel.mesh import Mesh


def build_workload(job: Job) -> Workload:
    _seed(job.train.seed)  # every rank builds the same weights
    workload: Workload = load_reference(job.model.builder)(job)
    if not any(parameter.requires_grad for parameter in workload.module.parameters()):
        raise WorkloadError("The model has no parameter that requires a gradient: nothing trains.")
    if dtype := precision.storage_dtype(job):
        _cast(workload.module, dtype)
        if isinstance(workload.loss, nn.Module):
            _cast(workload.loss, dtype)
    return workload


def build_step(
    workload: Workload, job: Job, mesh: Mesh, compilation: Compilation
) -> tuple[TrainStep, list[str]]:
    """The step, and warnings about settings that this workload leaves without effect."""
    blocks = [workload.module.get_submodule(name) for name in block_names(workload)]
    compilation.apply(workload.module, blocks)
    model = parallelize(workload, blocks, job, mesh)
    if isinstance(workload.loss, nn.Module):
        workload.loss.to(mesh.device)
    parameters = [parameter for parameter in model.module.parameters() if parameter.requires_grad]

    _seed(replica_seed(job, mesh.replica))  # dropout differs between replicas, as the data does
    batches = rank_microbatches(workload, job, mesh.replica)
    dtype = precision.storage_dtype(job)
    step = TrainStep(
        job=job,
        workload=workload,
        model=model,
        parameters=parameters,
        microbatches=[precision.place(batch, mesh.device, dtype) for batch in batches],
        optimizer=build_optimizer(workload, parameters, job.train),
        scaler=precision.gradient_scaler(job, model.module),
    )
    return step, list(_warnings(workload, blocks, job))


def _warnings(workload: Workload, blocks: list[nn.Module], job: Job) -> Iterator[str]:
    if not blocks and job.parallelism.shards_parameters:
        yield (
            "No repeated blocks were found, so FSDP gathers the whole model at once and saves "
            "little memory. Name them in Workload.blocks."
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


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
