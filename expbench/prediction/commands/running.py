"""Running a script without weights in a process of its own, and waiting for its recording."""

import os
import secrets
import subprocess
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

_NO_DATA = "If it runs on real tensors, it has to be measured."
_FIRST_STEP = (
    "Its first step was recorded, since it did not get through a second. What it keeps from one "
    "step to the next is left out."
)
_WRITABLE = "script.writable has no effect on a prediction, whose values are made up."


def record_script(request: Request) -> Recorded:
    """Raises Unmodelled, with the line at which the script stopped."""
    job = request.job
    if job.script.command:
        check_program(job.script.command[0], os.environ | job.env)
    with scratch_folder(secrets.token_hex(8)) as folder:
        answer = _run(request, folder)
        if isinstance(answer, ConfigError):
            raise answer
        if isinstance(answer, Recorded):
            if request.recorded_step == 1:
                answer.recording.caveats.append(_FIRST_STEP)
            if job.script.writable and records.read(folder / records.ISOLATION).layers:
                answer.recording.caveats.append(_WRITABLE)
            return answer
        if answer.is_final or not (folder / records.HAS_STEPPED).exists():
            raise Unmodelled(mask_for(job)(_explained(answer, request, folder)))
    # It has only one step, or what follows that needs real values.
    return record_script(replace(request, recorded_step=1))


def _run(request: Request, folder: Path) -> Recorded | Stopped | ConfigError:
    records.write(folder / records.REQUEST, request)
    with (folder / "log").open("wb") as log:
        agent = subprocess.Popen(
            [*python_module(None, "expbench.prediction.commands.agent"), str(folder)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        agent.wait()
    finally:
        agent.terminate()
        agent.wait()
    if (answer := folder / records.ANSWER).exists():
        return records.read(answer)
    return Stopped(f"The process that runs it ended with status {agent.returncode}.", is_final=True)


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
