"""The warnings that follow from a job's settings alone. results/warnings.py has the others."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import ParamSpec

Fields = ParamSpec("Fields")


@dataclass(frozen=True)
class JobWarning:
    """A warning about a job. Code checks `kind`; `message` is for people and may be reworded."""

    kind: str
    message: str


def job_warning(sentence: Callable[Fields, str]) -> Callable[Fields, JobWarning]:
    """Makes a function that returns a message return a JobWarning, whose kind is its name."""

    @wraps(sentence)
    def warning(*args: Fields.args, **kwargs: Fields.kwargs) -> JobWarning:
        return JobWarning(sentence.__name__, sentence(*args, **kwargs))

    return warning


@job_warning
def unused_setting(key: str, reason: str) -> str:
    return f"{key} has no effect {reason}."


@job_warning
def oversubscribed(ranks: int, threads: int, cpus: int, ranks_key: str) -> str:
    fix = f"{ranks_key}={cpus}" if ranks > cpus else f"cluster.threads_per_rank={cpus // ranks}"
    return (
        f"The CPU is oversubscribed: {ranks} ranks x {threads} threads on {cpus} cores, so "
        f"times include waiting for a core. Use {fix} or fewer."
    )


@job_warning
def predicted_not_to_fit(job: str, needed: str, capacity: str, hardware: str, advice: str) -> str:
    return (
        f"{job} is predicted not to fit: a rank needs {needed}, and {hardware} has {capacity}. "
        f"{advice}"
    )


@job_warning
def batch_not_limited_by_memory(size: int, reason: str) -> str:
    return f"train.batch_size=max stopped at {size:,} with memory to spare: {reason}."


@job_warning
def shared_gpus() -> str:
    return (
        "With cluster.share_gpus, ranks may take turns on a GPU and communicate over sockets. "
        "Use it to check that a set-up works, not to measure its speed."
    )


@job_warning
def untraced_ranks(traced: int, ranks: int) -> str:
    return (
        f"Only the first {traced} of {ranks} ranks are traced, so a straggler may be missed. "
        "Raise profiler.max_ranks, or name them in profiler.ranks."
    )


@job_warning
def collectives_off() -> str:
    return (
        "With parallelism.comms=false the ranks do not synchronize gradients, so this time is "
        "only a lower bound for the same job with parallelism.comms=true."
    )


@job_warning
def unbucketed_gathers() -> str:
    return (
        "SimpleFSDP gathers one parameter at a time unless inductor buckets and schedules "
        "them: use compiler=inductor for its real speed."
    )


@job_warning
def offload_on_cpu() -> str:
    return (
        "On CPU ranks, parallelism.offload has no other memory to move state to, so it saves none. "
        "Use it to check that a set-up works."
    )


@job_warning
def emulated_float8() -> str:
    return (
        "float8 is emulated on CPU, so this job's time and memory mean nothing, and it is not "
        "ranked. Use it with verify=true, to check that a set-up trains correctly."
    )


@job_warning
def cuda_graphs_off(replacement: str, reason: str, fix: str) -> str:
    return (
        f"CUDA graphs are turned off because {reason}, and {replacement} is used instead. "
        f"Use {fix} to measure them."
    )
