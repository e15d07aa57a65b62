"""Settings that have no effect in a job. They get a warning, and duplicate checks ignore them."""

import json
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import Any

from expbench.config.keys import flatten
from expbench.config.schema import Job
from expbench.config.stock import default_job
from expbench.config.strategies import Unused
from expbench.config.warnings import JobWarning, unused_setting

# Labels, and presets whose values have been copied into other keys.
_LABELS = ("model.sizes", "parallelism.name", "compiler.name", "profiler.name")
_NOT_RUN = ("hardware",)  # in a real run, it only says what memory to expect
_OVER_SSH = ("ssh", "mpi", "ec2")
# Some clusters, and the `cluster.*` keys that only they use.
CLUSTER_KEYS = {
    ("local",): "share_gpus",
    ("slurm", *_OVER_SSH, "external"): "interface",
    ("slurm", *_OVER_SSH): "ranks_per_node gpus_per_node setup",
    ("local", "slurm", *_OVER_SSH): "python",
    _OVER_SSH: "project export ssh_options",
    ("ssh", "mpi"): "hosts hostfile",
    ("mpi",): "mpirun_options",
    ("slurm",): "allocation wait max_jobs partition account qos constraint job_name time_min "
    "mem_gb cpus_per_rank gpu_type exclusive sbatch_options srun_options",
    ("ec2",): "instance_type image region key_name user subnet security_groups placement_group "
    "spot efa private_addresses self_destruct_min disk_gb capacity_reservation instance_profile",
}


def identity(job: Job, unused: Collection[str]) -> str:
    """A string that is equal for two resolved jobs exactly when they are duplicates."""
    ignored = {*_LABELS, *_NOT_RUN, *unused}
    settings = {key: value for key, value in flatten(job).items() if key not in ignored}
    return json.dumps(settings, sort_keys=True)


def unused_setting_warnings(
    job: Job, unused: Mapping[str, str], overridden: Collection[str], preset: tuple[str, ...] = ()
) -> list[JobWarning]:
    """Return a warning for each unused key that the user set.

    A key counts as set if it differs from its default, unless it starts with one of `preset`.
    """
    settings, defaults = flatten(job), _defaults(job.stock)
    return [
        unused_setting(key, reason)
        for key, reason in unused.items()
        if key in overridden or (not key.startswith(preset) and settings[key] != defaults[key])
    ]


@cache
def _defaults(is_stock: bool) -> dict[str, Any]:
    return flatten(default_job(is_stock))


def by_key(rules: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Map each key to the first reason that the rules give for it."""
    reasons: dict[str, str] = {}
    for keys, reason in rules:
        for key in keys.split():
            reasons.setdefault(key, reason)
    return reasons


def keys_of(group: str, names: str) -> str:
    return " ".join(f"{group}.{name}" for name in names.split())


def unused_by_any_task(job: Job) -> Unused:
    if not job.is_adaptive:
        yield "budget_s", "without repeats=auto"
    yield keys_of("predict", "tokens price_per_gpu_hour anchor"), "outside `expbench predict`"
    names = "trace_steps trace_time_pct trace_disk_mb hang_s"
    yield keys_of("watch", names), "outside `expbench watch`"
    if not job.wandb.project:
        yield "wandb.entity wandb.mode", "without wandb.project"
    name = job.cluster.name
    for clusters, names in CLUSTER_KEYS.items():
        if name not in clusters:
            yield keys_of("cluster", names), f"on cluster={name}: it is for {', '.join(clusters)}"
    if job.device == "cpu":
        yield "cluster.gpu_type", "on CPU: set cluster.gpus_per_node"
        yield "cluster.share_gpus", "on CPU"
    else:
        names = "pin_cores keep_memory polite_threads"
        yield keys_of("cluster", names), "on an accelerator: it is for CPU ranks"
