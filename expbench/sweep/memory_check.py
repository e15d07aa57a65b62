"""Warning, before anything is launched, of a job that is predicted not to fit in memory."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import msgspec
import psutil
import yaml

from expbench.clusters.probe import run_probe
from expbench.config import warnings
from expbench.config.errors import ConfigError
from expbench.config.hardware import DTYPES, Profile, cpu_profile
from expbench.config.keys import updated
from expbench.config.schema import Job
from expbench.config.sources import BUILT_IN
from expbench.config.validate import hardware_profile
from expbench.results.prediction import Prediction
from expbench.results.units import size
from expbench.sweep.plan import PlannedJob

# Only the memory of this profile is right, and only memory is asked of it.
_ANY = Profile(memory_gib=1, memory_gb_s=1, tflops=dict.fromkeys(DTYPES, 1.0))
_LINKS = {"intra_node_gb_s": 1.0, "inter_node_gbit_s": 1.0}


def warn_if_too_large(jobs: Sequence[PlannedJob]) -> None:
    asked = [(x, profile) for x in jobs if x.runs and (profile := _profile_for(x.job))]
    if not asked:
        return
    questions = [msgspec.json.encode((x.stored_job, profile)).decode() for x, profile in asked]
    with suppress(ConfigError):  # torch may be installed on the nodes alone
        answers = run_probe((), "memory", questions, module="expbench.prediction.probe")
        for (planned, _), answer in zip(asked, answers, strict=True):
            found = msgspec.convert(answer, Prediction)
            if found.fits is False:
                sizes = size(found.needed_bytes), size(found.capacity_bytes)
                name = f"Job {planned.blank.name}" if len(jobs) > 1 else "This job"
                warning = warnings.predicted_not_to_fit(name, *sizes, found.hardware)
            elif found.error and planned.job.hardware:
                warning = warnings.unused_setting("hardware", f"here. {found.error.rstrip('.')}")
            else:
                continue
            planned.blank = planned.blank.with_warnings([warning])


def _profile_for(job: Job) -> Profile | None:
    """None if the job is not worth the seconds that importing torch takes."""
    if job.task != "train" or job.revision:
        return None
    model, is_local = job.model, job.cluster.name == "local"
    if job.hardware:
        profile = hardware_profile(job.hardware)
        return updated(profile, {k: getattr(profile, k) or x for k, x in _LINKS.items()})
    if job.device == "cpu":
        if not (is_local and re.search(r"\db", model.size)):  # billions of parameters
            return None
        share = psutil.virtual_memory().total / job.processes / 2**30
        profile = cpu_profile(replace(_ANY, memory_gib=share, name="its share of this machine"))
        return updated(profile, _LINKS)
    numbers = {name: x for name, x in model.preset.args.items() if type(x) is int}
    is_enlarged = any(model.args[name] > x for name, x in numbers.items())
    if model.is_custom or (model.size == "tiny" and not is_enlarged):
        return None
    if is_local:
        return updated(_ANY, _LINKS | {"name": "this GPU", "memory_gib": 0})  # the probe reads it
    named = [x for x in _built_in() if x.name.startswith((job.cluster.gpu_type or "?").lower())]
    largest = max(named or _built_in(), key=lambda each: each.memory_gib)
    return largest if named else replace(largest, name=f"even the largest GPU, {largest.name}")


@cache
def _built_in() -> list[Profile]:
    files: list[Path] = sorted((BUILT_IN / "hardware").iterdir())
    return [hardware_profile(yaml.safe_load(file.read_bytes())) for file in files]
