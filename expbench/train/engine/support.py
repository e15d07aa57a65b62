"""What a job cannot do with its workload, which is only known once that has been built."""

from collections.abc import Iterator
from operator import attrgetter

from expbench.config.schema import Job
from expbench.config.stock import default_job
from expbench.config.warnings import JobWarning, unused_setting
from expbench.models.memory_format import CONVOLUTIONS
from expbench.models.workload import Workload
from expbench.train.engine.optimizer import sparse_parameters


def workload_conflicts(workload: Workload, job: Job) -> Iterator[str]:
    if workload.step:
        yield from own_step_conflicts(job)
    if job.has_master_copy and (workload.optimizer or workload.optimizers or workload.step):
        yield (
            "train.master_weights makes the optimizer and the step, and this workload has its "
            "own: use train.precision=bf16, which also updates fp32 weights."
        )
    if tables := sparse_parameters(workload.module):
        has = f"{next(iter(tables)) or 'The model'} has sparse gradients"
        dense = "build it with sparse=False"
        if job.parallelism.data not in ("none", "ddp") or job.dims.model * job.dims.ep > 1:
            name = job.parallelism.name
            yield f"{has}, which parallelism={name} cannot shard: use parallelism=ddp, or {dense}."
        if job.has_master_copy:
            yield f"{has}, which train.master_weights cannot take: unset it, or {dense}."
        if job.dims.batch > 1 and not job.uses_gloo:
            yield f"{has}, which only gloo can all-reduce: use parallelism=single, or {dense}."
        if job.train.clip_norm or (
            job.parallelism.uses_ddp and job.parallelism.comm_hook != "none"
        ):
            yield f"{has}, which train.clip_norm and comm_hook cannot take: unset them, or {dense}."


def unused_by_workload(workload: Workload, job: Job) -> Iterator[JobWarning]:
    reasons: dict[str, str] = {}
    if (workload.optimizer or workload.optimizers) and job.train.optimizer != "none":
        names = ("train.optimizer", "train.lr", "train.fused_optimizer")
        reasons |= dict.fromkeys(names, "on a workload with its own optimizer")
    if workload.step and job.parallelism.gathers_in_hooks:
        reason = "on a Workload.step, which may run a forward without a backward"
        reasons["parallelism.reshard_after_forward"] = reason
    if workload.dataset is None and (job.model.is_custom or "expbench." not in job.model.builder):
        names_of_data = (f"data.{name}" for name in vars(job.data))
        reasons |= dict.fromkeys(names_of_data, "on a workload without a dataset")
    if not any(isinstance(module, CONVOLUTIONS) for module in workload.module.modules()):
        reasons["train.channels_last"] = "on a model without 2D convolutions"
    for key, reason in reasons.items():
        if attrgetter(key)(job) != attrgetter(key)(default_job(job.stock)):
            yield unused_setting(key, reason)


def own_step_conflicts(job: Job) -> Iterator[str]:
    train, own = job.train, "Workload.step"
    if job.dims.pp > 1:
        yield (
            f"A pipeline's schedule runs forward and backward itself, so it cannot run a {own}: "
            "use parallelism=ddp, zero1 or fsdp."
        )
    if job.dims.tp > 1:
        yield (
            f"Tensor parallelism has to reduce gradients between backward and the optimizer, which "
            f"a {own} runs itself: use parallelism=ddp, zero1 or fsdp."
        )
    if job.dims.cp * job.dims.ep > 1:
        yield f"parallelism.cp and ep cannot reach inside a {own}: give a loss instead."
    if train.precision == "float8":
        yield f"train.precision=float8 cannot be verified in a {own}: convert the model yourself."
    if job.parallelism.data == "fsdp1":
        yield f"FSDP1 cannot run a {own}, which may call a module's children: use parallelism=fsdp."
    for key, is_set in {
        "train.microbatches": job.microbatches > 1,
        "train.mode": train.mode != "full",
        "train.optimizer=none": train.optimizer == "none",
        "train.clip_norm": train.clip_norm,
        "train.allreduce_input": train.allreduce_input,
    }.items():
        if is_set:
            yield f"{key} cannot act on a {own}, which is the whole step: do that in the step."
    if "fp16" in (train.precision, job.parallelism.param_dtype):
        yield f"fp16 needs a gradient scaler around the backward of a {own}: use bf16."
