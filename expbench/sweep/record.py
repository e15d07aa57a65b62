"""Keeping a job's result.json true to its samples."""

import os
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from expbench.analysis.bandwidth import summarize_collectives
from expbench.analysis.summary import summarize, with_environment, with_verification
from expbench.report.tensorboard import write_tensorboard
from expbench.results.directory import RunDirectory
from expbench.results.samples import CollectiveSample, RankRecord
from expbench.results.schema import OPEN, Error, Result, Status
from expbench.sweep.plan import PlannedJob


def record(
    planned: PlannedJob, status: Status, launches: int, error: Error | None, commit: str | None
) -> Result:
    job, directory = planned.job, planned.directory
    result = replace(planned.blank, status=status, error=error)
    if environment := directory.read_environment():
        if commit:
            environment.git_commit = commit.removesuffix("-dirty")
            environment.git_dirty = commit.endswith("-dirty")
        environment.slurm_job = os.environ.get("SLURM_JOB_ID")
        result = with_environment(result, job, environment)
    if verified := directory.read_verification():
        result = with_verification(result, verified)
    if job.task == "collectives":
        kind = list[CollectiveSample]
        samples = [directory.read_records(n, job.ranks, kind) for n in range(launches)]
        result = summarize_collectives(result, samples)
    else:
        records = [directory.read_records(n, job.ranks, RankRecord) for n in range(launches)]
        result = summarize(result, job, records)
    publish(result, directory)
    return result


def publish(result: Result, directory: RunDirectory) -> None:
    """result.json goes last: once it says `ok`, nothing is missing."""
    if result.status not in OPEN:
        write_tensorboard(result, directory)
    directory.write_result(result)


def close_open(jobs: Iterable[PlannedJob], status: Status, error: Error | None = None) -> None:
    """Ends the jobs that nothing is working on any more. They keep the launches that they have."""
    for planned in jobs:
        if (result := planned.result()).status in OPEN:
            stopped = f"Stopped after {result.launches_done} of {planned.job.repeats} launches."
            closed = replace(result, status=status, error=error or Error(None, stopped))
            with suppress(OSError):  # a full disk may be the very cause
                publish(closed, planned.directory)


def current_commit() -> str | None:
    """Of the folder that the command was run in: the user's project."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout.strip()
    return None
