"""Finding the size for train.batch_size=max, with short launches in folders of their own."""

import math
import shutil
from collections.abc import Callable

from expbench.config import warnings
from expbench.config.keys import updated
from expbench.config.schema import Profiler
from expbench.launch.protocol import Failure
from expbench.results.directory import RunDirectory
from expbench.results.schema import Error, Result
from expbench.results.units import size
from expbench.sweep.batch_search import MAX_BATCH_SIZE, Attempt, largest_batch, with_batch_size
from expbench.sweep.capacity import measured_capacity
from expbench.sweep.history import JobHistory
from expbench.sweep.plan import PlannedJob, blank_result
from expbench.sweep.progress import Progress

# The optimizer's state and DDP's buckets are complete after two steps. PowerSGD needs a third.
_BRIEF = {
    "train.steps": 1,
    "train.log_every": 0,
    "profiler": Profiler(trace=False),
    "verify": False,
}
_WARMUP = 3


class _Stopped(Exception):
    pass


def find_largest_batch(
    history: JobHistory, launch: Callable[[JobHistory], Failure | None], progress: Progress
) -> None:
    """Sets the job's batch size, or else ends the job with the reason."""
    job, results = history.job, dict[int, Result]()
    limit = (job.tune.memory_gib or math.inf) * 2**30
    brief = updated(job, _BRIEF | {"train.warmup": min(job.train.warmup, _WARMUP)})

    def attempt(batch_size: int) -> Attempt:
        sized = with_batch_size(brief, batch_size)
        directory = RunDirectory(history.directory.batch_search / str(batch_size))
        shutil.rmtree(directory.path, ignore_errors=True)
        directory.path.mkdir(parents=True)
        blank = blank_result(sized, str(batch_size), {}, "")
        short = JobHistory(PlannedJob(sized, directory, blank), None, shares_cache=True)
        failure = launch(short)
        short.read_environment()
        if not failure:
            short.append(0)
        short.publish(*((failure.status, failure.error) if failure else ("ok", None)))
        result = results[batch_size] = short.result
        peak = result.memory.peak_bytes
        progress.news([history.result], f"a batch of {batch_size}: {size(peak) or result.status}")
        if result.status == "cancelled":
            raise _Stopped
        return Attempt(peak, min(limit, measured_capacity(result) or math.inf))

    try:
        found = largest_batch(job.batch_size, attempt)
    except _Stopped:
        return history.publish("cancelled", list(results.values())[-1].error)
    if not found:
        return _end(history, results[job.batch_size])
    history.set_batch_size(found)
    above = results.get(min((each for each in results if each > found), default=0))
    if above is None:
        history.warn(warnings.batch_not_limited_by_memory(found, f"{MAX_BATCH_SIZE:,} is the most"))
    elif above.status not in ("ok", "oom") and above.error:
        reason = above.error.message.partition("\n")[0].rstrip(".")
        history.warn(warnings.batch_not_limited_by_memory(found, f"a larger one failed: {reason}"))
    return history.publish("running")


def _end(history: JobHistory, smallest: Result) -> None:
    if error := smallest.error:
        log = history.directory.log_file(error.rank or 0)
        if (own := history.directory.batch_search / smallest.name / "logs").is_dir():
            shutil.copytree(own, log.parent, dirs_exist_ok=True)  # error messages point there
        history.keep_memory_of(smallest)
        return history.publish(smallest.status, error)
    if (peak := smallest.memory.peak_bytes) is None:
        message = "The peak memory could not be measured: give train.batch_size a number."
        return history.publish("failed", Error(None, message))
    message = f"Even a batch of {smallest.name} takes {size(peak)}, which is over the limit"
    message += ": raise tune.memory_gib." if history.job.tune.memory_gib else " of this device."
    history.keep_memory_of(smallest)
    return history.publish("oom", Error(None, message))
