"""Saying what went wrong in a rank, and which rank is at fault."""

import signal
import sysconfig
import time
import traceback
from collections.abc import Mapping
from pathlib import Path

from expbench.config.errors import ConfigError, Conflict
from expbench.results.directory import RunDirectory
from expbench.results.samples import LIVE_PREFIX, Failure, Launch
from expbench.results.schema import Error, Status

_MAX_MESSAGE = 2000
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]) + "/",
    "<",  # frozen and generated code
)
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
_TIMED_OUT = ("timed out waiting", "collective operation timeout", "application timeout")


def describe_exception(error: BaseException, rank: int) -> Failure:
    while error.__cause__ and "failed to run" in str(error):  # as a pipeline stage wraps it
        error = error.__cause__
    at, text, kind = time.time(), str(error).strip(), type(error).__name__
    is_ours = kind == "WorkloadError" or isinstance(error, ConfigError)
    message = (text if is_ours else f"{kind}: {text}")[:_MAX_MESSAGE]
    frames = traceback.extract_tb(error.__traceback__)
    if own := [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]:
        message += f"\n  at {own[-1].filename}:{own[-1].lineno}, in {own[-1].name}: {own[-1].line}"
    status = "oom" if kind in ("MemoryError", "OutOfMemoryError") else _status(text)
    if isinstance(error, Conflict):  # one that only the built model could show
        return Failure("skipped", Error(None, message), at)
    if "find_unused_parameters" in text:
        message = (
            "Some parameters got no gradient, which DDP does not expect: "
            "use parallelism.find_unused_parameters=true."
        )
    return Failure(status, Error(rank, message + _MENDS.get(status, "")), at)


def first_failure(
    directory: RunDirectory, launch: Launch, exit_codes: Mapping[int, int]
) -> Failure:
    """Of the ranks that ended by themselves, the one whose end made the others fail.

    A rank records its exception before its connections close, so the earliest record is the cause.
    One that died without a record had no such chance, and goes before them all.
    """
    failures = [
        directory.read_failure(launch, rank) or _sudden_death(directory, rank, code)
        for rank, code in exit_codes.items()
    ]
    return min(failures, key=lambda failure: failure.at)


def _sudden_death(directory: RunDirectory, rank: int, exit_code: int) -> Failure:
    log = directory.log_file(rank)
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    if exit_code >= 0:
        message = f"The rank exited with status {exit_code} before it had finished."
    else:
        message = f"The rank was killed by {signal.Signals(-exit_code).name}."
    if exit_code == -signal.SIGKILL:
        message += " If you did not send it, the system probably ran out of memory."
    # NCCL's watchdog reports a timeout in the log, then aborts the process.
    telling = [
        line for line in lines if not line.startswith(LIVE_PREFIX) and _status(line) != "failed"
    ]
    status = _status(telling[0]) if telling else "failed"
    if telling:
        message += f"\n  {telling[0][:_MAX_MESSAGE]}{_MENDS[status]}"
    return Failure(status, Error(rank, message), at=0.0)


def _status(text: str) -> Status:
    if any(sign in text.lower() for sign in _OUT_OF_MEMORY):
        return "oom"
    return "timeout" if any(sign in text.lower() for sign in _TIMED_OUT) else "failed"


_MENDS: dict[Status, str] = {
    "oom": "\n  Lower train.batch_size, raise train.microbatches, or use parallelism=fsdp.",
    "timeout": "\n  Another rank hung. If it is only slow, raise cluster.step_timeout_s.",
}
