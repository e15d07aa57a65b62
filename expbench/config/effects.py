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
        if key in overridden or settings[key] != defaults[key]
    ]


def inert_settings(job: Job) -> dict[str, str]:
    """The keys that change nothing in this job, each with the end of a sentence that says why."""
    inert: dict[str, str] = {}
    for rules in (_model, _parallelism, _compiler, _train):
        for group, names, reason in rules(job):
            for name in names.split():
                inert.setdefault(f"{group}.{name}", reason)
    return inert


Rules = Iterator[tuple[str, str, str]]


def _model(job: Job) -> Rules:
    model = job.model
    if not model.sizes:
        yield "model", "size", f"on model={model.name}, which has one size"
    if not model.is_custom:
        yield "model", "factory", f"on model={model.name}: use model=custom"
    if model.is_custom:
        yield "train", "seq_len", "on your own model: pass it to the factory in model.args"
    elif model.preset.cpu.seq_len is None:
        yield "train", "seq_len", f"on model={model.name}, which reads no sequences"


def _parallelism(job: Job) -> Rules:
    parallelism = job.parallelism
    under = f"under parallelism={parallelism.name}"
    if parallelism.data != "ddp":
        names = "bucket_cap_mb bucket_views find_unused_parameters"
        yield "parallelism", names, f"{under}: it is for ddp"
        yield "compiler", "optimize_ddp", f"{under}: it is for ddp"
    if job.train.mode == "forward":
        names = "bucket_views reshard_after_forward reduce_dtype"
        if not (job.compiler.backend and job.compiler.optimize_ddp):
            names += " bucket_cap_mb"
        yield "parallelism", names, "with train.mode=forward, which has no gradients"
    if not parallelism.shards_parameters:
        names = "reshard_after_forward param_dtype reduce_dtype"
        yield "parallelism", names, f"{under}: it is for fsdp"


def _compiler(job: Job) -> Rules:
    if job.compiler.backend is None:
        names = "mode scope dynamic fullgraph optimize_ddp"
        yield "compiler", names, "without compilation: try compiler=inductor"
    if job.compiler.backend != "inductor":
        yield "compiler", "mode", f"on backend {job.compiler.backend}: it is for inductor"
    if not job.profiler.trace:
        yield "profiler", "steps", "without a trace: use profiler=trace"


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
