"""The checks of a job that depend on its task."""

from collections.abc import Collection
from dataclasses import fields

from expbench.config import effects
from expbench.config.errors import Conflict
from expbench.config.keys import flatten
from expbench.config.schema import Job
from expbench.config.stock import STOCK
from expbench.config.strategies import Unused
from expbench.config.warnings import JobWarning
from expbench.launch.task import all_tasks, task_of


def check_job(job: Job, overridden: Collection[str] = ()) -> list[JobWarning]:
    """The warnings for a resolved job. Raises Conflict if it cannot run."""
    task = task_of(job)
    for reason in task.conflicts(job):
        raise Conflict(reason)
    others = [each for each in all_tasks().values() if each is not task]
    presets = tuple(f"{group}." for other in others for group in other.presets)
    unused = effects.unused_setting_warnings(job, unused_settings(job), overridden, presets)
    return [*task.warnings(job), *unused]


def identity(job: Job) -> str:
    """Equal for two resolved jobs exactly when they would do the same thing."""
    strategy = "" if job.has_workload else job.parallelism.name  # for a script it is no label
    return effects.identity(job, unused_settings(job)) + strategy


def tuned_defaults(job: Job) -> list[str]:
    """The keys that are on in this job, take effect, and are off in a plain script."""
    settings, unused = flatten(job), unused_settings(job)
    off = [key for key, stock in STOCK.items() if stock is False]
    asked = job.script.changes if job.stock else []  # those are reported as changes
    return [key for key in off if settings[key] and key not in unused and key not in asked]


def unused_settings(job: Job) -> dict[str, str]:
    """The keys that have no effect in a job, each with the reason."""
    own = task_of(job).unused(job)
    return effects.by_key([*_keys_of_other_tasks(job), *effects.unused_by_any_task(job), *own])


def _keys_of_other_tasks(job: Job) -> Unused:
    settings = flatten(job)
    for section in fields(job):
        owners = [name for name, task in all_tasks().items() if section.name in task.settings]
        if owners and job.task not in owners:
            keys = " ".join(key for key in settings if key.partition(".")[0] == section.name)
            yield keys, f"under task={job.task}: it is for task={' or '.join(owners)}"
