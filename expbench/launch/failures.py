"""Turning a rank's exception or exit code into a Failure with a helpful message."""

import resource
import signal
from pathlib import Path

from expbench.config.schema import Job
from expbench.config.secret_variables import mask_for
from expbench.launch.protocol import Failure
from expbench.launch.raised import Raised
from expbench.launch.task import task_of
from expbench.results.directory import last_lines
from expbench.results.schema import Error, Status
from expbench.results.units import size
from expbench.system.errors import is_broken_connection, is_out_of_memory
from expbench.system.memory import UNSEEN_AFTER_A_KILL, memory_limits

_MAX_MESSAGE = 2000
_TIMED_OUT = ("timed out waiting", "collective operation timeout", "application timeout")


def describe_exception(error: Raised, rank: int, job: Job) -> Failure:
    task, mask = task_of(job), mask_for(job)
    text = mask(error.text)
    message = (text if error.is_ours else f"{error.kind}: {text}")[:_MAX_MESSAGE] + error.place
    status = "oom" if is_out_of_memory(f"{error.kind}: {text}") else _status(text)
    if error.is_conflict:  # one that is found only once the model is built
        return Failure("skipped", Error(None, message), error.at)
    if not error.is_ours:
        if conflict := task.conflict_behind(text):
            return Failure("skipped", Error(None, conflict), error.at)
        message = task.explain(text, message, job)
    if error.is_disk_full:
        message += "\n  The disk is full: free some space, then run `expbench resume`."
    message += _fix(status, job) + error.notes
    is_secondary = is_broken_connection(text)
    return Failure(status, Error(rank, mask(message)), error.at, is_secondary, "gloo" in text)


def describe_exit(log: Path, rank: int, exit_code: int, was_oom_kill: bool, job: Job) -> Failure:
    """Describes a rank that exited without reporting an outcome.

    The failure has `at=0`, so that it sorts before the exceptions that other ranks reported.
    """
    if exit_code == -signal.SIGKILL and was_oom_kill:
        return Failure("oom", Error(rank, _describe_kill() + _fix("oom", job)), at=0.0)
    if exit_code >= 0:
        message = f"The rank exited with status {exit_code} before it had finished."
    else:
        message = f"The rank was killed by {signal.Signals(-exit_code).name}."
    # NCCL's watchdog and the C++ runtime give their reason in the log, then abort.
    has_aborted = exit_code == -signal.SIGABRT
    lines = last_lines(log) if has_aborted else []
    error_lines = [
        line for line in lines if _status(line) != "failed" or is_broken_connection(line)
    ]
    error_lines += [line.strip() for line in lines if line.startswith("  what():")][-1:]
    reason = error_lines[0][:_MAX_MESSAGE] if error_lines else ""
    status = _status(reason)
    if reason:
        message += f"\n  {reason}{_fix(status, job)}"
    message += task_of(job).quoted_output(log)
    return Failure(status, Error(rank, message), 0.0, is_broken_connection(reason), has_aborted)


def _describe_kill() -> str:
    largest = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return (
        "The kernel killed the rank, because its node or job ran out of memory. The largest of its "
        f"ended processes had reached {size(largest)}, and the limit for all of them is "
        f"{size(min(memory_limits()))}.\n  {UNSEEN_AFTER_A_KILL}"
    )


def _fix(status: Status, job: Job) -> str:
    """A line to append to the message."""
    if status == "timeout":
        return "\n  Another rank hung. If it is only slow, raise cluster.step_timeout_s."
    if status == "oom" and (fix := task_of(job).out_of_memory_fix(job)):
        return f"\n  {fix}"
    return ""


def _status(text: str) -> Status:
    if is_out_of_memory(text):
        return "oom"
    return "timeout" if any(phrase in text.lower() for phrase in _TIMED_OUT) else "failed"
