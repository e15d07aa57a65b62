"""Running out of memory, whether an allocation failed or the kernel killed a rank."""

import math
import re
import shlex
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from expbench.config.errors import ConfigError
from expbench.config.profiles import profile_of
from expbench.diagnose.memory.findings import failure_message
from expbench.diagnose.memory.reading import read_snapshots
from expbench.results.diagnosis import describe_ranks
from expbench.results.memory import MemoryDiagnosis
from expbench.results.units import size
from expbench.system.errors import is_broken_connection
from expbench.system.memory import UNSEEN_AFTER_A_KILL
from expbench.watch.reading.processes import Process
from expbench.watch.reading.records import read_columns
from expbench.watch.reading.run import Attempt, Run
from expbench.watch.reading.state import last_launches
from expbench.watch.schema import State, WatchFinding

_MAX_MESSAGE = 400
_SCHEDULERS = ("srun", "mpirun", "mpiexec")
_PROGRAM = re.compile(r"python[\d.]*|torchrun|accelerate|trl|(ba)?sh|[^=]+\.sh")
# How a command ends if its rank gets SIGKILL: itself, or through a shell, torchrun or DeepSpeed.
_AFTER_A_KILL = (-signal.SIGKILL, 128 + signal.SIGKILL, 1, 256 - signal.SIGKILL)


class Failure(NamedTuple):
    finding: WatchFinding
    memory: MemoryDiagnosis | None
    warnings: list[str]


def out_of_memory(attempt: Attempt, forward_share: float | None) -> Failure | None:
    errors = {
        rank: error
        for rank, process in attempt.ranks.items()
        if (error := process.last("error")) and error["is_out_of_memory"]
    }
    if not errors:
        return None
    rank = min(errors, key=lambda each: (errors[each]["step"], errors[each]["at"]))
    step = attempt.first_step + errors[rank]["step"]
    text = " ".join(errors[rank]["message"].split())[:_MAX_MESSAGE] or errors[rank]["type"]
    memory, warnings = _read_snapshot(attempt.ranks[rank])
    if memory:
        memory.rank, text = rank, failure_message(memory)
        for saving in memory.savings:
            if saving.kind == "checkpointing" and forward_share:
                saving.time_ratio = 1 + forward_share
    message = f"{describe_ranks(list(errors)).capitalize()} ran out of memory in step {step:,}: "
    finding = WatchFinding(
        kind="out_of_memory", message=message + text, rank=rank, ranks=sorted(errors), step=step
    )
    return Failure(finding, memory, warnings)


def _read_snapshot(process: Process) -> tuple[MemoryDiagnosis | None, list[str]]:
    if not (file := process.steps_file.with_suffix(".pickle")).is_file():
        return None, []
    try:
        return read_snapshots([file])
    except ConfigError as error:
        return None, [str(error)]


def killed_for_memory(run: Run, state: State) -> WatchFinding | None:
    """The kernel counts its kills for a whole host, so the job's own end has to agree."""
    hosts = {launch["host"] for launch in last_launches(run) if launch.get("oom_kills")}
    has_no_other_cause = state.exit_status in (*_AFTER_A_KILL, None) and not state.is_live
    if not (hosts and has_no_other_cause and run.attempts):
        return None
    attempt = run.attempts[-1]
    errors = (process.last("error") for process in attempt.ranks.values())
    silent = [x for x in attempt.ranks.values() if x.facts["host"] in hosts and not x.has_exited]
    # A killed rank's peers see only that it is gone. Any other error is the job's own.
    if not silent or not all(_is_of_a_lost_peer(error) for error in errors if error):
        return None
    largest = max(silent, key=_last_host_bytes)
    step = attempt.first_step + largest.steps
    message = (
        f"The kernel of {largest.facts['host']} killed a process for lack of memory, and rank "
        f"{largest.rank} vanished in step {step:,}."
    )
    if held := _last_host_bytes(largest):
        message += f" It had {size(held)} when last read."
    if limit := largest.facts["host_limit_bytes"]:
        message += f" The limit for all processes there is {size(limit)}. {UNSEEN_AFTER_A_KILL}"
    return WatchFinding(
        kind="out_of_memory", message=message, rank=largest.rank, ranks=[largest.rank], step=step
    )


def _is_of_a_lost_peer(error: Mapping[str, Any]) -> bool:
    return is_broken_connection(error["message"]) or "DistBackendError" in error["type"]


def _last_host_bytes(process: Process) -> int:
    if not process.steps:
        return 0
    columns = read_columns(process.steps_file, process.steps - 1, process.steps)
    last = float(columns["host_memory_bytes"][-1])
    return int(last) if math.isfinite(last) else 0


def predict_command(run: Run) -> str:
    """NAME is left to the user, unless the job's GPU has a built-in profile."""
    profiles = (profile_of(name) for each in run.processes if (name := each.facts["device_name"]))
    hardware = next((profile.name for profile in profiles if profile), "NAME")
    command = run.manifest["command"]
    if Path(command[0]).name in _SCHEDULERS:  # predict starts what they would have started
        starts = (n for n, word in enumerate(command) if _PROGRAM.fullmatch(Path(word).name))
        command = command[next(starts, 0) :]
    ranks = max(process.facts["world_size"] or 1 for process in run.processes)
    world_size = f" world_size={ranks}" if ranks > 1 and Path(command[0]).name != "torchrun" else ""
    return f"expbench predict hardware={hardware}{world_size} -- {shlex.join(command)}"
