"""Adding the changes that would fit to the results of jobs that ran out of memory."""

import math
from collections.abc import Sequence
from dataclasses import replace

import psutil

from expbench.config.hardware import Profile
from expbench.config.profiles import any_cpu, gpu_like, gpu_named, with_links
from expbench.config.schema import Job
from expbench.config.validate import hardware_profile
from expbench.results.memory import OutOfMemory
from expbench.results.schema import Result
from expbench.sweep.fixes import Shortage, ask_for_fixes, shortage_of
from expbench.sweep.plan import PlannedJob
from expbench.sweep.progress import Progress
from expbench.sweep.report.wording import without_general_fix

# glibc's heap often cannot reuse a freed tensor's block, so that it grows far beyond the tensors.
_RETURN_LARGE_BLOCKS = "+env.MALLOC_MMAP_THRESHOLD_=131072"


def store_fixes(jobs: Sequence[PlannedJob], progress: Progress) -> None:
    """Call it after the last launch, since a prediction would disturb a measurement."""
    results = [(planned, planned.result()) for planned in jobs if can_have_fixes(planned.job)]
    failed = [(x, r) for x, r in results if r.status == "oom" and not (r.fixes or r.fix_notes)]
    if not failed:
        return
    progress.say("Predicting which changes would fit")
    answers = ask_for_fixes([measured_shortage(planned.job, result) for planned, result in failed])
    for (planned, result), (fixes, notes) in zip(failed, answers, strict=True):
        if fixes and result.error:
            result.error.message = without_general_fix(result.error.message, planned.job)
        planned.directory.write_result(replace(result, fixes=fixes, fix_notes=notes))


def can_have_fixes(job: Job) -> bool:
    return job.task in ("train", "script") and not job.revision and job.predict.fixes_s > 0


def measured_shortage(job: Job, result: Result) -> Shortage:
    """For a job that ran out of memory, or took more than tune.memory_gib."""
    shortage = shortage_of(job, _profile(job, result), result.overrides)
    shortage.batch_may_grow = result.job.wants_largest_batch
    if job.tune.memory_gib and result.job.wants_largest_batch:
        shortage.peak_limit_bytes = round(job.tune.memory_gib * 2**30)
    if result.memory.peak_bytes:
        shortage.measured_bytes = result.memory.peak_bytes
        return shortage
    failure = result.out_of_memory or OutOfMemory(None)
    if job.device == "cpu" and not any(name.startswith("MALLOC_") for name in job.env):
        shortage.allocator_overrides = [_RETURN_LARGE_BLOCKS]
    # If a tensor failed although there was room, the cause was the fragmentation that this ends.
    is_explained = shortage.allocator_overrides and failure.request_bytes and failure.capacity_bytes
    shortage.has_run_out = not is_explained
    shortage.allocator_bytes = failure.capacity_bytes or failure.held_bytes
    shortage.measured_bytes = (failure.held_bytes or 0) + (failure.request_bytes or 0)
    return shortage


def _profile(job: Job, result: Result) -> Profile:
    """That of the device that the job ran on, with the memory that a rank had."""
    found = result.environment
    sharing = max((node.ranks_on_cpus for node in found.nodes), default=1) if found else 1
    if job.device == "cpu":
        total = found.memory_bytes if found else psutil.virtual_memory().total / job.processes
        profile = any_cpu(min(total, (job.cluster.mem_gb or math.inf) * 2**30) / (sharing or 1))
    elif found and found.device_memory_bytes:
        ranks_on_gpu = (sharing or 1) if job.shares_gpus else 1
        profile = gpu_like(found.device, found.device_memory_bytes // ranks_on_gpu)
    else:
        profile = gpu_named(job.cluster.gpu_type)
    if job.hardware and (given := hardware_profile(job.hardware)).device == job.device:
        return replace(with_links(given), memory_gib=profile.memory_gib)
    return replace(profile, device=job.device)
