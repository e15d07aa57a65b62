"""Saying what went wrong in a rank."""

import re
import signal
import sysconfig
import time
import traceback
from contextlib import suppress
from pathlib import Path

from expbench.config.errors import ConfigError, Conflict, is_disk_full
from expbench.results.directory import last_lines
from expbench.results.messages import Failure
from expbench.results.schema import Error, Status

_MAX_MESSAGE = 2000
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]) + "/",
    "<",  # frozen and generated code
)
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
_TIMED_OUT = ("timed out waiting", "collective operation timeout", "application timeout")
_BROKEN_CONNECTION = ("by peer", "broken pipe", "remote process exited", "failed to recv")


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
    if "No available kernel" in text:
        message = (
            "The kernel that train.attention names cannot take this model's attention, and the "
            "rank's log says why: try train.precision=bf16, or train.attention=auto."
        )
    if is_disk_full(error):
        message += "\n  The disk is full: free some space, then run `expbench resume`."
    return Failure(status, Error(rank, message + _MENDS.get(status, "")), at, _is_echo(text))


def sudden_death(log: Path, rank: int, exit_code: int, kernel_was_short: bool) -> Failure:
    """A rank that ended without a word. It goes before any that had the time to complain."""
    if exit_code == -signal.SIGKILL and kernel_was_short:
        message = "The kernel killed the rank, because its node or job ran out of memory."
        return Failure("oom", Error(rank, message + _MENDS["oom"]), at=0.0)
    if exit_code >= 0:
        message = f"The rank exited with status {exit_code} before it had finished."
    else:
        message = f"The rank was killed by {signal.Signals(-exit_code).name}."
    # NCCL's watchdog and the C++ runtime give their reason in the log, then abort.
    lines = last_lines(log) if exit_code == -signal.SIGABRT else []
    telling = [line for line in lines if _status(line) != "failed" or _is_echo(line)]
    reason = telling[0][:_MAX_MESSAGE] if telling else ""
    status = _status(reason)
    message += f"\n  {reason}{_MENDS.get(status, '')}" if reason else ""
    return Failure(status, Error(rank, message), at=0.0, is_echo=_is_echo(reason))


def kernel_oom_kills() -> int:
    with suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return 0


def _is_echo(text: str) -> bool:
    return any(sign in text.lower() for sign in _BROKEN_CONNECTION)


def _status(text: str) -> Status:
    if any(sign in text.lower() for sign in _OUT_OF_MEMORY):
        return "oom"
    return "timeout" if any(sign in text.lower() for sign in _TIMED_OUT) else "failed"


_MENDS: dict[Status, str] = {
    "oom": "\n  Lower train.batch_size, raise train.microbatches, or use parallelism=fsdp.",
    "timeout": "\n  Another rank hung. If it is only slow, raise cluster.step_timeout_s.",
}
