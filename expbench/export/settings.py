"""What becomes of each key of a job: it is exported, has no bearing on the step, or is refused."""

from collections.abc import Iterator
from typing import Any

from expbench.config.errors import ConfigError
from expbench.config.keys import flatten, spell, updated
from expbench.config.schema import Job
from expbench.train.plan import with_unused_keys_reset


def _keys(**groups: str) -> set[str]:
    return {f"{group}.{name}" for group, names in groups.items() for name in names.split()}


EXPORTED = {"world_size", "device", "env"} | _keys(
    model="name builder size factory args library pretrained lora.rank lora.targets lora.alpha "
    "lora.dropout",
    parallelism="data replicate tp checkpointing bucket_cap_mb bucket_views static_graph "
    "find_unused_parameters comm_hook powersgd_rank wrap reshard_after_forward param_dtype "
    "reduce_dtype sequence_parallel loss_parallel offload",
    compiler="backend mode scope dynamic fullgraph optimize_ddp activation_memory_budget",
    train="batch_size global_batch_size seq_len microbatches steps warmup precision sync tf32 "
    "cudnn_tf32 cudnn_benchmark attention optimizer fused_optimizer manual_gc lr clip_norm seed "
    "channels_last loss_chunks master_weights",
    data="workers prefetch pin_memory synthetic",
    cluster="name threads_per_rank pin_cores keep_memory polite_threads ranks_per_node "
    "gpus_per_node interface setup python export partition account qos constraint job_name "
    "time_min mem_gb cpus_per_rank gpu_type exclusive sbatch_options srun_options",
)

# These say how to measure, report or obtain machines, or matter only beside a refused key.
# `stock` has already been applied to the keys that it changes.
IRRELEVANT = {"repeats", "margin_pct", "budget_s", "stock", "verify", "verbose"} | _keys(
    model="sizes has_tp_plan has_cp_support flops_per_sample checkout",
    parallelism="name schedule stages_per_rank split split_points float8_all_gather",
    compiler="name",
    train="duration_s log_every float8_recipe",
    cluster="start_method startup_timeout_s step_timeout_s peak_tflops dry_run hosts hostfile "
    "project ssh_options mpirun_options allocation wait max_jobs instance_type image region "
    "key_name user subnet security_groups placement_group spot efa private_addresses "
    "self_destruct_min disk_gb capacity_reservation instance_profile",
)
IRRELEVANT_GROUPS = {
    *("profiler", "script", "collectives", "wandb", "hardware", "predict", "tune", "watch")
}

# Only the default of each can be exported.
REFUSED = {
    "task": "only a training step has a script",
    "revision": "the script would import the working tree, not that revision",
    "parallelism.pp": "a pipeline needs expbench's tracing and cuts of the model",
    "parallelism.cp": "context parallelism needs expbench's attention",
    "parallelism.ep": "expert parallelism needs expbench's dispatch of tokens",
    "parallelism.async_tp": "it needs private switches of torch",
    "parallelism.comms": "ranks that skip their collectives do not train one model",
    "train.mode": "such a step does not train",
    "train.allreduce_input": "it only adds traffic to a benchmark",
    "cluster.share_gpus": "ranks that share a GPU need expbench's changes to gloo",
}


def refusal(what: str, reason: str, fix: str) -> ConfigError:
    return ConfigError(f"Cannot export {what}: {reason}. {fix}.")


def is_irrelevant(key: str) -> bool:
    return key in IRRELEVANT or key.partition(".")[0] in IRRELEVANT_GROUPS


def exportable(job: Job) -> Job:
    """The job with the keys that its strategy ignores at their defaults. Raises for a refusal."""
    defaults = flatten(Job())
    if job.task == "train":
        job = with_unused_keys_reset(job)
    if not job.shares_gpus:
        job = updated(job, {"cluster.share_gpus": False})
    settings = flatten(job)
    for key in dict.fromkeys([*REFUSED, *settings]):
        if key not in EXPORTED and not is_irrelevant(key) and settings[key] != defaults[key]:
            reason = REFUSED.get(key, "export does not know this key")
            fix = f"Export a job with {key}={spell(defaults[key])}"
            raise refusal(f"{key}={spell(settings[key])}", reason, fix)
    for key, reason, instead in _refused_values(job):
        raise refusal(f"{key}={spell(settings[key])}", reason, f"Export a job with {instead}")
    return job


def is_exportable(job: Job) -> bool:
    """As far as its keys say. Its model may still be refused."""
    try:
        exportable(job)
    except ConfigError:
        return False
    return True


def _refused_values(job: Job) -> Iterator[tuple[str, str, Any]]:
    options, backend = job.parallelism, job.compiler.backend or ""
    if job.train.precision == "float8":
        yield "train.precision", "expbench chooses the layers to convert", "train.precision=bf16"
    if job.train.optimizer == "none":
        yield "train.optimizer", "such a step does not train", "an optimizer"
    if backend == "print" or ":" in backend:
        yield "compiler.backend", "torch has no backend of that name", "compiler=inductor"
    if job.dims.tp > 1 and job.dims.batch > 1 and options.uses_ddp:
        reason = "beside tp it needs expbench's gradient buckets, as torch's DDP takes no DTensors"
        yield "parallelism.data", reason, "parallelism=fsdp_tp"
    if job.dims.tp > 1 and options.uses_ddp and options.comm_hook != "none":
        yield "parallelism.comm_hook", "tp has no DDP to hook into", "parallelism=tp"
    if job.dims.tp > 1 and job.has_master_copy:
        reason = "beside tp, its gradient buckets need expbench's mesh"
        yield "train.master_weights", reason, "parallelism=zero1 or fsdp_tp"
