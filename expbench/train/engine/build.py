"""Putting a job's step together: workload, precision, compilation, parallelism, optimizer."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from expbench.compat.devices import tf32_switches
from expbench.config.errors import Conflict
from expbench.config.non_finite import with_numbers
from expbench.config.references import load_reference
from expbench.config.schema import Job
from expbench.config.warnings import JobWarning, unused_setting
from expbench.models.batches import Batch, replica_seed, split_batch
from expbench.models.blocks import block_names
from expbench.models.finding_experts import expert_modules
from expbench.models.fine_tuning import with_fine_tuning
from expbench.models.loading import LoadedBatches, first_batch
from expbench.models.nested import shapes_of, tensors_in
from expbench.models.sources import BatchSource, FixedBatch, ToDevice
from expbench.models.workload import Workload, WorkloadError, call
from expbench.results import warnings
from expbench.results.facts import PipelinePlan
from expbench.train.engine import precision
from expbench.train.engine.compile import Compilation
from expbench.train.engine.optimizer import build_optimizers, rebind
from expbench.train.engine.step import OwnStep, TrainStep
from expbench.train.engine.support import unused_by_workload, workload_conflicts
from expbench.train.parallel.apply import Parallelizer, data_parallel_strategy, parallel_attention
from expbench.train.parallel.context.batches import SplitSequences, with_weighted_loss
from expbench.train.parallel.context.huggingface import drop_masks
from expbench.train.parallel.dtypes import mixed_dtypes
from expbench.train.parallel.float8 import check_float8_kernels
from expbench.train.parallel.mesh import Mesh
from expbench.train.plan import plan_of


def build_workload(job: Job) -> Workload:
    seed_all(job.train.seed)  # every rank builds the same weights
    precision.set_tf32(job)
    with _keeping_settings(job) as undone:
        workload: Workload = load_reference(job.model.builder)(with_numbers(job))
        workload = with_fine_tuning(workload, job)
        if any(map(is_lazy, workload.module.parameters())):
            _initialize_lazy_modules(workload, job)
    workload.caveats += undone
    for reason in workload_conflicts(workload, job):
        raise Conflict(reason)
    if not any(parameter.requires_grad for parameter in workload.module.parameters()):
        raise WorkloadError("The model has no parameter that requires a gradient: nothing trains.")
    if dtype := precision.storage_dtype(job):
        # Adapters stay in fp32, as with peft's get_peft_model.
        precision.cast_floats(workload.module, dtype, only_frozen=bool(job.model.lora.rank))
        if isinstance(workload.loss, nn.Module):
            precision.cast_floats(workload.loss, dtype)
    return workload


def build_step(
    workload: Workload, job: Job, mesh: Mesh, cuts: PipelinePlan | None = None
) -> tuple[TrainStep, list[JobWarning]]:
    """Returns the step and warnings about the workload. `cuts` fixes a pipeline's stages."""
    blocks, compilation = block_names(workload), Compilation(job)
    input_dtype, _ = mixed_dtypes(job.parallelism)
    batches = build_batches(workload, job, mesh.batch_index, mesh.device, input_dtype)
    if isinstance(workload.loss, nn.Module):
        workload.loss.to(mesh.device)
    if mesh.context:
        batches = SplitSequences(batches, workload.module, mesh.context)
        drop_masks(workload.module, workload.tokens_per_sample)
        workload = with_weighted_loss(workload)
    scaler = precision.gradient_scaler(job, workload.module, mesh.device)
    if job.train.precision == "float8":
        check_float8_kernels(job)

    names = _parameter_names(workload)
    strategy = data_parallel_strategy(job, mesh)
    parallelizer = Parallelizer(workload, blocks, job, mesh, strategy, compilation.apply)
    if mesh.pipeline is None:
        model = parallelizer.whole_model()
    else:
        model = parallelizer.pipeline(batches.peek()[0], partial(precision.autocast, job), cuts)
    parameters = [parameter for parameter in model.module.parameters() if parameter.requires_grad]
    seed_all(replica_seed(job, mesh.batch_index))  # dropout differs wherever the data does

    optimizers = build_optimizers(workload, parameters, job, strategy.optimizer_shards())
    if workload.optimizer or workload.optimizers:
        for optimizer in optimizers:
            rebind(optimizer, names | _parameter_names(workload), list(model.named_parameters()))
    if not job.has_master_copy:
        optimizers = list(map(strategy.wrap_optimizer, optimizers))
    inputs = tensors_in([b.inputs for b in batches.peek()]) if job.train.allreduce_input else []
    step = (OwnStep if workload.step else TrainStep)(
        job=job,
        workload=workload,
        model=model,
        parameters=parameters,
        batches=batches,
        compilation=compilation,
        optimizers=optimizers,
        scaler=scaler,
        input_copy=torch.cat([tensor.detach().flatten() for tensor in inputs]) if inputs else None,
        plan=strategy.plan,
        is_tensor_parallel=mesh.tensor is not None,
        attention=parallel_attention(workload, job, mesh),
    )
    return step, list(_warnings(workload, blocks, job))


def build_batches(
    workload: Workload,
    job: Job,
    batch_index: int,
    device: torch.device,
    input_dtype: torch.dtype | None = None,
) -> BatchSource:
    """Builds a rank's batch source. `input_dtype` casts only inputs, to match FSDP's dtype."""

    def to_device(batch: Batch) -> Batch:
        inputs, targets = precision.place(batch, device, precision.storage_dtype(job))
        return Batch(precision.place(inputs, device, input_dtype), targets)

    seed_all(replica_seed(job, batch_index))  # for a batch function that ignores its generator
    with _keeping_settings(job):  # the factory may be called again
        return batch_source(workload, job, batch_index, to_device)


def batch_source(
    workload: Workload, job: Job, batch_index: int, to_device: ToDevice
) -> BatchSource:
    """The source for one part of the global batch."""
    if workload.dataset is not None:
        return LoadedBatches(workload, job, batch_index, to_device)
    split = split_batch(workload, job, batch_index)
    if job.dims.pp > 1 and len({str(shapes_of(each)) for each in split.microbatches}) > 1:
        raise Conflict(
            "The microbatches differ in shape, and a pipeline needs one shape: pad them."
        )
    return FixedBatch(split, to_device)


@contextmanager
def _keeping_settings(job: Job) -> Iterator[list[str]]:
    """Undoes settings that training code often makes on import, and yields messages that say so."""
    undone: list[str] = []
    threads, switches = torch.get_num_threads(), tf32_switches(job.device)
    yield undone
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
        undone.append(warnings.setting_undone("thread count", "cluster.threads_per_rank").message)
    if tf32_switches(job.device) != switches:
        undone.append(warnings.setting_undone("precision of fp32 matmuls", "train.tf32").message)
    precision.set_tf32(job)
    if job.train.cudnn_benchmark is not None:
        torch.backends.cudnn.benchmark = job.train.cudnn_benchmark


def _initialize_lazy_modules(workload: Workload, job: Job) -> None:
    """Runs one forward, in eval mode so that it leaves batch statistics alone."""
    model, modes = workload.module, {each: each.training for each in workload.module.modules()}
    if workload.dataset is None:
        batch = split_batch(workload, job, 0).microbatches[0]
    else:
        batch = first_batch(workload, job)
    seed_all(job.train.seed)
    with torch.no_grad(), suppress(NotImplementedError):  # with a step, it may have no forward
        call(model.eval(), batch.inputs)
    for module, is_training in modes.items():
        module.training = is_training
    if left := [name for name, parameter in model.named_parameters() if is_lazy(parameter)]:
        raise WorkloadError(
            f"{left[0]} is lazy, and a forward of the model does not reach it: call its module "
            "once in your factory."
        )


def _parameter_names(workload: Workload) -> dict[int, str]:
    """By id, since holding on to the parameters would keep the unsharded ones in memory."""
    return {id(parameter): name for name, parameter in workload.module.named_parameters()}


def _warnings(workload: Workload, blocks: list[str], job: Job) -> Iterator[JobWarning]:
    plan = plan_of(job)
    if not blocks and plan.shards_blocks:
        yield warnings.no_blocks()
    if not blocks and plan.checkpoints_every:
        reason = "on a model without repeated blocks: name them in Workload.blocks"
        yield unused_setting("parallelism.checkpointing", reason)
    if job.train.precision == "float8" and expert_modules(workload.module):
        yield warnings.experts_not_in_float8()
    if not workload.module.training:
        yield warnings.eval_mode()
    yield from unused_by_workload(workload, job)


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
