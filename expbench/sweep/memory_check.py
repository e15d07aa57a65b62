"""Warning, before anything is launched, of a job that is predicted not to fit in memory."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import msgspec
import psutil

from expbench.config import warnings
from expbench.config.errors import ConfigError
from expbench.config.hardware import Profile
from expbench.config.profiles import any_cpu, gpu_like, gpu_named, with_links
from expbench.config.schema import Job
from expbench.config.validate import hardware_profile
from expbench.launch.clusters.probe import run_probe
from expbench.report.fixes import fix_sentence
from expbench.results.prediction import Prediction
from expbench.results.units import size
from expbench.sweep.fixes import shortage_of
from expbench.sweep.plan import PlannedJob

_SEE_PREDICT = "`expbench predict` lists the changes that would make it fit."


def warn_if_too_large(jobs: Sequence[PlannedJob]) -> None:
    asked = [(x, profile) for x in jobs if x.runs and (profile := _profile_for(x.job))]
    if not asked:
        return
    shortages = [shortage_of(x.stored_job, profile, x.blank.overrides) for x, profile in asked]
    questions = [msgspec.json.encode(each).decode() for each in shortages]
    with suppress(ConfigError):  # torch may be installed only on the nodes
        answers = run_probe((), "memory", questions, module="expbench.prediction.probe")
        for (planned, _), answer in zip(asked, answers, strict=True):
            found = msgspec.convert(answer, Prediction)
            if found.fits is False:
                sizes = size(found.needed_bytes), size(found.capacity_bytes)
                name = f"Job {planned.blank.name}" if len(jobs) > 1 else "This job"
                advice = fix_sentence(found.fixes[0]) if found.fixes else _SEE_PREDICT
                warning = warnings.predicted_not_to_fit(name, *sizes, found.hardware, advice)
            elif found.error and planned.job.hardware:
                warning = warnings.unused_setting("hardware", f"here. {found.error.rstrip('.')}")
            else:
                continue
            planned.blank = planned.blank.with_warnings([warning])


def _profile_for(job: Job) -> Profile | None:
    """The hardware to check against. None if the job is too small to be worth importing torch."""
    if job.task != "train" or job.revision:
        return None
    model, is_local = job.model, job.cluster.name == "local"
    if job.hardware:
        return with_links(hardware_profile(job.hardware))
    if job.device == "cpu":
        if not (is_local and re.search(r"\db", model.size)):  # billions of parameters
            return None
        share = psutil.virtual_memory().total / job.processes
        return replace(any_cpu(share), name="its share of this machine")
    numbers = {name: x for name, x in model.preset.args.items() if type(x) is int}
    is_enlarged = any(model.args[name] > x for name, x in numbers.items())
    if model.is_custom or (model.size == "tiny" and not is_enlarged):
        return None
    # With no memory given, the probe reads that of the GPU.
    return gpu_like("", 0) if is_local else gpu_named(job.cluster.gpu_type)
