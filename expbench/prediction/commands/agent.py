"""The process that protects the user's files, starts the command, and ends all that it started."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from expbench.config.errors import ConfigError
from expbench.config.script import arguments
from expbench.launch.variables import remove_variables
from expbench.prediction.commands import records
from expbench.prediction.commands.records import Request, Stopped, first_rank_variables
from expbench.script.isolation.entering import enter_without_weights
from expbench.script.startup import observing_variables
from expbench.system.machine import adopt_orphans, die_with_parent

_ENTRY = "expbench.prediction.commands.inside.attach"
# Inside an allocation, Lightning and accelerate would take their ranks from these.
_OF_ANOTHER_JOB = re.compile(r"(SLURM|OMPI|PMIX?|MV2)_\w+")
_POLL_S = 0.02


def main(folder: Path) -> None:
    request: Request = records.read(folder / records.REQUEST)
    _set_variables(request, folder)
    try:
        isolation = enter_without_weights(request.job, folder)
    except ConfigError as error:
        records.write(folder / records.ANSWER, error)
        return
    records.write(folder / records.ISOLATION, isolation)
    if request.job.script.writable and not isolation.layers:
        records.write(folder / records.REQUEST, replace(request, has_real_writes=True))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    die_with_parent(signal.SIGTERM)
    adopt_orphans()
    try:
        if stopped := _run(request, folder):
            records.write(folder / records.ANSWER, stopped)
    finally:
        _kill_descendants()


def _set_variables(request: Request, folder: Path) -> None:
    job = request.job
    for name, value in first_rank_variables(job.processes, request.ranks_per_node).items():
        if job.script.torchrun:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)
    remove_variables(_OF_ANOTHER_JOB)
    os.environ.update(job.env)
    os.environ.update(observing_variables(_ENTRY, folder, os.environ))
    os.environ.update(CUDA_VISIBLE_DEVICES="", PYTHONUNBUFFERED="1", USE_HUB_KERNELS="NO")


def _run(request: Request, folder: Path) -> Stopped | None:
    """Returns None once the script has answered."""
    script, limit_s = request.job.script, request.job.cluster.startup_timeout_s
    command = [*(script.command or [sys.executable, str(script.path)]), *arguments(script)]
    try:
        process, deadline = subprocess.Popen(command), time.monotonic() + limit_s
    except OSError as error:
        return Stopped(f"Cannot start {command[0]}: {error.strerror}.")
    while True:
        status = process.poll()
        if (folder / records.ANSWER).exists():
            return None
        if status is not None:
            for file in folder.glob("unobserved-*.txt"):
                return Stopped(f"It could not be observed: {file.read_text()}.")
            return Stopped(f"It exited with status {status}, before an optimizer's step.")
        if time.monotonic() > deadline:
            reason = f"It was not done in cluster.startup_timeout_s={limit_s:g} seconds."
            return Stopped(reason, is_final=True)
        time.sleep(_POLL_S)


def _kill_descendants() -> None:
    """Parents first, so that a shell does not go on to its next command."""
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        os.wait()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
