"""Slurm's own commands. Accounting is optional there, so nothing relies on sacct."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from expbench.config.errors import ConfigError

_TIMEOUT_S = 60
_ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY"),
    *("NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE", "REVOKED", "UNKNOWN"),
)
# Slurm takes such a job, and leaves it pending for ever.
_HOPELESS = ("PartitionNodeLimit", "PartitionTimeLimit", "PartitionConfig", "BadConstraints")


class SlurmError(Exception):
    """What a command said, in its own words."""


class JobState(NamedTuple):
    state: str = "UNKNOWN"
    reason: str = ""
    nodes: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    @property
    def is_hopeless(self) -> bool:
        return self.state == "PENDING" and self.reason in _HOPELESS


def require_slurm() -> None:
    for command in ("sbatch", "squeue", "scancel"):
        if not shutil.which(command):
            raise ConfigError(
                f"cluster=slurm needs {command} on your PATH: run expbench on a login node."
            )


def submit(script: Path, options: Sequence[str] = ()) -> str:
    answer = _run("sbatch", "--parsable", *options, str(script))
    if not (numbers := re.findall(r"^(\d+)(?:;.*)?$", answer, re.MULTILINE)):
        raise SlurmError(f"sbatch gave no job number: {answer.strip()}")
    return numbers[-1]


def states(ids: Collection[str]) -> dict[str, JobState]:
    """Raises SlurmError if the controller does not answer, which is no news of a job."""
    try:
        listing = _run("squeue", "-h", "--states=all", "-j", ",".join(ids), "-o", "%i|%T|%r|%N")
    except SlurmError as error:
        if "Invalid job id" not in str(error):
            raise
        listing = ""
    rows = (line.split("|") for line in listing.splitlines())
    known = {row[0]: JobState(*row[1:]) for row in rows if len(row) == 4}
    return {number: known.get(number) or _remembered(number) for number in ids}


def cancel(ids: Collection[str]) -> None:
    if ids:
        _run("scancel", "--quiet", *ids)


def hostnames(node_list: str) -> list[str]:
    try:
        return _run("scontrol", "show", "hostnames", node_list).split()
    except SlurmError as error:
        raise ConfigError(f"Cannot list the nodes {node_list}: {error}") from None


def gpus_by_node(number: str) -> dict[str, int]:
    """What a job was given, which no variable says. Empty if Slurm does not tell."""
    try:
        details = _run("scontrol", "show", "job", "--details", number)
    except SlurmError:
        return {}
    return {
        name: sum(map(int, re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)\(", resources)))
        for nodes, resources in re.findall(r"(?m)^\s*Nodes=(\S+) .*GRES=(\S*)", details)
        for name in hostnames(nodes)
    }


def outside_any_job() -> dict[str, str]:
    """Our variables, less those by which a job that we are in would shape a new one."""
    inherited = re.compile(r"(SLURM|SLURMD|SRUN)_") if "SLURM_JOB_ID" in os.environ else None
    return {
        name: value
        for name, value in os.environ.items()
        if name in ("SLURM_CONF", "SLURM_CONF_SERVER")
        or not (name.startswith(("SQUEUE_", "SCANCEL_")) or (inherited and inherited.match(name)))
    }


def _remembered(number: str) -> JobState:
    """squeue forgets a job five minutes after its end."""
    with suppress(SlurmError):
        if words := _run("sacct", "-nXP", "-o", "state", "-j", number).split():
            return JobState(words[0] if words[0] in _ENDED else "UNKNOWN")
    return JobState()


def _run(*command: str) -> str:
    try:
        done = subprocess.run(
            command,
            env=outside_any_job(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
            start_new_session=True,  # Ctrl-C must not cut off an sbatch that has been heard
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{command[0]}: {error}") from None
    if done.returncode:
        raise SlurmError((done.stderr or done.stdout).strip())
    return done.stdout
