"""Asking a torch subprocess which changes would make a job fit. prediction.fixes answers."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field

import msgspec

from expbench.config.hardware import Profile
from expbench.config.schema import Job
from expbench.config.secret_variables import mask_for
from expbench.launch.clusters.probe import OpenProbe
from expbench.results.prediction import Remedy

Fixes = tuple[list[Remedy], list[str]]  # with their notes

MAX_JOBS = 4  # of one command, whose fixes are searched for
NOT_SEARCHED = (
    f"Changes that would fit are looked for in {MAX_JOBS} jobs of a sweep at most, and for "
    "predict.fixes_s seconds in all. To get this job's, give it to `expbench predict` by itself."
)
_NO_ANSWER = "No changes were predicted: torch is missing here, or predict.fixes_s ran out."
_GRACE = 1.5  # the search stops by itself between two predictions; this ends one that hangs


@dataclass
class Shortage:
    """A resolved job that does not fit, and what is known of the memory that it has."""

    job: Job
    profile: Profile
    overrides: dict[str, str] = field(default_factory=dict)  # as the user gave them
    # Either of these takes the place of the profile's memory.
    allocator_bytes: int | None = None  # what torch's allocator can have
    peak_limit_bytes: int | None = None  # from tune.memory_gib
    measured_bytes: int | None = None  # in tensors: the peak of a real run was at least this
    has_run_out: bool = False  # so it needs more than it had, whatever is predicted
    allocator_overrides: list[str] = field(default_factory=list)  # which every fix includes
    batch_may_grow: bool = False  # then each rank keeps its batch, in place of the global one
    available_ranks: int | None = None  # None if there may be any number
    is_on_local_gpus: bool = False  # then the subprocess counts them


def shortage_of(job: Job, profile: Profile, overrides: dict[str, str]) -> Shortage:
    """For a job on its own cluster. More ranks on this machine's CPUs would share its memory."""
    if job.cluster.name != "local":
        return Shortage(job, profile, overrides)
    if job.device == "cpu" or job.shares_gpus:
        return Shortage(job, profile, overrides, available_ranks=job.processes)
    return Shortage(job, profile, overrides, is_on_local_gpus=True)


def ask_for_fixes(shortages: Sequence[Shortage]) -> list[Fixes]:
    """It never raises, and takes little more than predict.fixes_s."""
    job, started = shortages[0].job, time.monotonic()
    seconds, answers = job.predict.fixes_s, list[Fixes]()
    with closing(OpenProbe(job, "expbench.prediction.probe", started + _GRACE * seconds)) as probe:
        for shortage in shortages:
            left_s = started + seconds - time.monotonic()
            if answers and (len(answers) >= MAX_JOBS or left_s <= 0):
                answers.append(([], [NOT_SEARCHED]))
                continue
            answer = probe.ask("fixes", msgspec.json.encode(shortage).decode(), str(left_s))
            fixes, notes = msgspec.convert(answer or ([], [_NO_ANSWER]), Fixes)
            answers.append((fixes, list(map(mask_for(shortage.job), notes))))
    return answers
