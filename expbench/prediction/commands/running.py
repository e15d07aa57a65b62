"""Running a script without weights in a process of its own, and waiting for its recording."""

import os
import secrets
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from expbench.config.commands import check_program
from expbench.config.errors import ConfigError
from expbench.config.secret_variables import mask_for
from expbench.launch.clusters.probe import python_module
from expbench.launch.scratch import scratch_folder
from expbench.prediction.commands import records
from expbench.prediction.commands.records import Recorded, Request, Stopped
from expbench.prediction.events import Unmodelled
from expbench.results.directory import quoted_last_lines

_POLL_S = 0.02
_NO_DATA = "If it runs on real tensors, it has to be measured."


def record_script(request: Request) -> Recorded:
    """Raises Unmodelled, with the line at which the script stopped."""
    job = request.job
    if job.script.command:
        check_program(job.script.command[0], os.environ | job.env)
    with scratch_folder(secrets.token_hex(8)) as folder:
        answer = _run(request, folder)
        if isinstance(answer, Recorded):
            return answer
        if isinstance(answer, ConfigError):
            raise answer
        if not (folder / records.HAS_STEPPED).exists():
            raise Unmodelled(mask_for(job)(_explained(answer, request, folder)))
    # It has only one step, or what follows that needs real values.
    return record_script(replace(request, recorded_step=1))


def _run(request: Request, folder: Path) -> Recorded | Stopped | ConfigError:
    records.write(folder / records.REQUEST, request)
    answer, limit_s = folder / records.ANSWER, request.job.cluster.startup_timeout_s
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(
            [*python_module(None, "expbench.prediction.commands.agent"), str(folder)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    deadline = time.monotonic() + limit_s
    try:
        while not (answer.exists() or _has_exited(process.pid)):
            if time.monotonic() > deadline:
                reason = f"It took no step in cluster.startup_timeout_s={limit_s:g} seconds."
                return Stopped(reason)
            time.sleep(_POLL_S)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if answer.exists():
        return records.read(answer)
    for file in folder.glob("unobserved-*.txt"):
        return Stopped(f"It could not be observed: {file.read_text()}.")
    return Stopped(f"It exited with status {process.returncode}, before an optimizer's step.")


def _has_exited(pid: int) -> bool:
    """The process is not reaped, so that the number of its group cannot be given to another."""
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _explained(stopped: Stopped, request: Request, folder: Path) -> str:
    if not stopped.place:
        text = stopped.reason + quoted_last_lines(folder / "log")
    else:
        text = f"Run without weights, the script stopped at {stopped.place}\n  {stopped.reason}"
    if stopped.is_error:
        text += f"\n  {_NO_DATA}"
        if not request.job.script.torchrun:
            text += " If it needs torchrun's variables or several GPUs, give world_size."
    if (isolation := folder / records.ISOLATION).exists():
        text += records.read(isolation).advice(text, nodes=1)
    return text
