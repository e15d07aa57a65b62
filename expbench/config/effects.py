"""Which settings take effect in a job: what makes two jobs twins, and what to warn about."""

import json
from collections.abc import Collection, Iterator

from expbench.config.keys import flatten
from expbench.config.schema import Job

# Names for people to read, and presets already folded into other keys.
_LABELS = ("model.sizes", "parallelism.name", "compiler.name", "profiler.name")


def identity(job: Job) -> str:
    """Equal for two resolved jobs exactly when they would do the same thing."""
    ignored = {*_LABELS, *inert_settings(job)}
    settings = {key: value for key, value in flatten(job).items() if key not in ignored}
    return json.dumps(settings, sort_keys=True)


def ignored_setting_warnings(job: Job, overridden: Collection[str]) -> list[str]:
    """A warning for each setting that was asked for and changes nothing."""
    settings, defaults = flatten(job), flatten(Job())
    return [
        f"{key} has no effect {reason}."
        for key, reason in inert_settings(job).items()
        if key in overridden or (settings[key] != defaults[key] and reason != _NO_MODEL)
    ]


def inert_settings(job: Job) -> dict[str, str]:
    """The keys that change nothing in this job, each with the end of a sentence that says why."""
    inert: dict[str, str] = {}
    parallelism = (_data_parallel, _sharding, _model_parallel)
    for rules in (_task, _cluster, _model, *parallelism, _compiler, _profiler, _train):
        for group, names, reason in rules(job):
            for name in names.split():
                inert.setdefault(f"{group}.{name}".lstrip("."), reason)
    return inert


Rules = Iterator[tuple[str, str, str]]


_NO_MODEL = "under task=collectives, which trains no model"
_OVER_SSH = ("ssh", "mpi", "ec2")
_CLUSTER_KEYS = {
    ("slurm", *_OVER_SSH, "external"): "interface",
    ("slurm", *_OVER_SSH): "ranks_per_node gpus_per_node setup python",
    _OVER_SSH: "project export ssh_options",
    ("ssh", "mpi"): "hosts hostfile",
    ("mpi",): "mpirun_options",
    ("slurm",): "allocation wait max_jobs partition account qos constraint job_name time_min "
    "mem_gb cpus_per_rank gpu_type exclusive sbatch_options srun_options",
    ("ec2",): "instance_type image region key_name user subnet security_groups placement_group "
    "spot efa private_addresses self_destruct_min",
}


def _task(job: Job) -> Rules:
    if not job.wandb.project:
        yield "wandb", "entity mode", "without wandb.project"
    if job.task == "train":
        yield "collectives", "ops sizes_mb", "without task=collectives"
        return
    groups = ("model.", "parallelism.", "compiler.", "profiler.", "train.", "verify")
    yield "", " ".join(key for key in flatten(job) if key.startswith(groups)), _NO_MODEL


def _cluster(job: Job) -> Rules:
    name = job.cluster.name
    for clusters, names in _CLUSTER_KEYS.items():
        if name not in clusters:
            yield "cluster", names, f"on cluster={name}: it is for {', '.join(clusters)}"
    if job.device == "cpu":
        yield "cluster", "gpu_type", "on CPU: set cluster.gpus_per_node"
    else:
        names = "pin_cores keep_memory polite_threads"
        yield "cluster", names, "on an accelerator: it is for CPU ranks"


def _model(job: Job) -> Rules:
    model = job.model
    if not model.sizes:
        yield "model", "size", f"on model={model.name}, which has one size"
    if not model.is_custom:
        yield "model", "factory", f"on model={model.name}: use model=custom"
    if model.library not in ("hf", "timm"):
        yield "model", "pretrained", f"on model={model.name}: it is for hf and timm"
    if model.library != "torchbench":
        yield "model", "checkout", f"on model={model.name}: it is for torchbench"
    if model.is_custom:
        yield "train", "seq_len", "on your own model: pass it to the factory in model.args"
    elif model.preset.cpu.seq_len is None:
        yield "train", "seq_len", f"on model={model.name}, which reads no sequences"


def _data_parallel(job: Job) -> Rules:
    options, compiler = job.parallelism, job.compiler
    under = f"under parallelism={options.name}"
    hooks = "comm_hook powersgd_rank"
    reduction = f"bucket_views static_graph find_unused_parameters {hooks}"
    if not options.uses_ddp:
        yield "parallelism", reduction, f"{under}: it is for ddp"
        yield "compiler", "optimize_ddp", f"{under}: it is for ddp"
        if options.data != "simple_fsdp" or compiler.backend != "inductor":
            yield "parallelism", "bucket_cap_mb", f"{under}: it is for ddp"
    elif job.train.mode == "forward":
        splits_graph = compiler.backend and compiler.optimize_ddp
        names = f"{reduction} comms" if splits_graph else f"{reduction} comms bucket_cap_mb"
        yield "parallelism", names, "with train.mode=forward, which has no gradients"
    if options.data != "ddp":
        yield "parallelism", "comms", f"{under}: it is for ddp"
    elif not options.comms:
        yield "parallelism", hooks, "with parallelism.comms=false"
    if options.comm_hook != "powersgd":
        yield "parallelism", "powersgd_rank", "without parallelism.comm_hook=powersgd"


def _sharding(job: Job) -> Rules:
    options = job.parallelism
    under = f"under parallelism={options.name}"
    if not options.shards_parameters:
        names = "wrap reshard_after_forward param_dtype reduce_dtype"
        yield "parallelism", names, f"{under}: it is for fsdp"
    if options.data != "fsdp":
        yield "parallelism", "replicate", f"{under}: it is for hsdp"
    if options.data == "simple_fsdp":
        yield "parallelism", "wrap", f"{under}, which gathers each parameter as it is used"
        if job.compiler.backend in (None, "print", "eager"):
            yield "parallelism", "reshard_after_forward", f"{under} until backward is compiled"
    elif options.wrap == "root":
        yield "parallelism", "reshard_after_forward", "on the root, which backward needs at once"
    if job.pipeline_ranks > 1:
        yield "parallelism", "reshard_after_forward", "in a pipeline, whose stages stay gathered"
    if job.train.mode == "forward":
        names = "reshard_after_forward reduce_dtype"
        yield "parallelism", names, "with train.mode=forward, which has no gradients"


def _model_parallel(job: Job) -> Rules:
    under = f"under parallelism={job.parallelism.name}"
    if job.tensor_ranks == 1:
        yield "parallelism", "sequence_parallel loss_parallel", f"{under}: it is for tp"
    if job.pipeline_ranks == 1:
        yield "parallelism", "schedule stages_per_rank split split_points", f"{under}: it is for pp"
    if job.parallelism.split_points:
        yield "parallelism", "split", "when parallelism.split_points names the cuts"


def _compiler(job: Job) -> Rules:
    if job.compiler.backend is None:
        names = "mode scope dynamic fullgraph optimize_ddp"
        yield "compiler", names, "without compilation: try compiler=inductor"
    if job.compiler.backend != "inductor":
        yield "compiler", "mode", f"on backend {job.compiler.backend}: it is for inductor"


def _profiler(job: Job) -> Rules:
    profiler, reason = job.profiler, "without a trace: use profiler=trace"
    if not profiler.trace:
        yield "profiler", "shapes stacks", reason
    if not (profiler.trace or profiler.nsys):
        yield "profiler", "wait warmup steps", reason
    if not (profiler.trace or profiler.nsys or profiler.memory):
        yield "profiler", "ranks max_ranks", reason
    if profiler.ranks:
        yield "profiler", "max_ranks", "when profiler.ranks names them"


def _train(job: Job) -> Rules:
    train = job.train
    if job.device == "cpu":
        yield "train", "tf32", "on CPU"
    if train.steps:
        yield "train", "duration_s", "when train.steps is set"
    if train.mode != "full":
        names = "optimizer fused_optimizer lr clip_norm"
        yield "train", names, f"with train.mode={train.mode}: use train.mode=full"
    if train.optimizer == "none":
        yield "train", "fused_optimizer lr", "with train.optimizer=none"
    if train.optimizer == "sgd":
        yield "train", "fused_optimizer", "with train.optimizer=sgd, which is one kernel already"
