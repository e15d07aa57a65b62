"""The process that protects the user's files, and then becomes the command."""

import os
import re
import signal
import sys
from pathlib import Path

from expbench.config.errors import ConfigError
from expbench.config.script import arguments
from expbench.launch.variables import remove_variables
from expbench.prediction.commands import records
from expbench.prediction.commands.records import Request, Stopped, first_rank_variables
from expbench.script.isolation.entering import enter_without_weights
from expbench.script.startup import observing_variables
from expbench.system.machine import die_with_parent

_ENTRY = "expbench.prediction.commands.inside.attach"
# Inside an allocation, Lightning and accelerate would take their ranks from these.
_OF_ANOTHER_JOB = re.compile(r"(SLURM|OMPI|PMIX?|MV2)_\w+")


def main(folder: Path) -> None:
    die_with_parent(signal.SIGKILL)
    request: Request = records.read(folder / records.REQUEST)
    job, script = request.job, request.job.script
    for name, value in first_rank_variables(job.processes, request.ranks_per_node).items():
        if script.torchrun:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)
    remove_variables(_OF_ANOTHER_JOB)
    os.environ.update(job.env)
    os.environ.update(observing_variables(_ENTRY, folder, os.environ))
    os.environ.update(CUDA_VISIBLE_DEVICES="", PYTHONUNBUFFERED="1", USE_HUB_KERNELS="NO")
    command = [*(script.command or [sys.executable, str(script.path)]), *arguments(script)]
    try:
        records.write(folder / records.ISOLATION, enter_without_weights(job, folder))
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that
            signal.signal(number, signal.SIG_DFL)
        os.execvp(command[0], command)
    except ConfigError as error:
        records.write(folder / records.ANSWER, error)
    except OSError as error:
        reason = f"Cannot start {command[0]}: {error.strerror}."
        records.write(folder / records.ANSWER, Stopped(reason))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
