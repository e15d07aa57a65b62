"""Keeping a job's result.json true to its samples."""

import os
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from expbench.analysis.bandwidth import summarize_collectives
from expbench.analysis.summary import summarize, with_environment, with_verification
from expbench.analysis.trace.merge import merge_traces
from expbench.analysis.trace.runs import diagnose_job
from expbench.config.errors import ConfigError
from expbench.report.files import write_report
from expbench.report.progress import Progress
from expbench.report.tensorboard import write_tensorboard
from expbench.report.wandb import send_to_wandb
from expbench.results.directory import RunDirectory
from expbench.results.manifest import Root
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
        if launches and job.profiler.trace and status not in OPEN:
            result = _with_diagnosis(result, planned)
    publish(result, directory)
    return result


def _with_diagnosis(result: Result, planned: PlannedJob) -> Result:
    try:
        diagnosis = diagnose_job(planned.directory, result)
        merge_traces(planned.directory, planned.job.profiled_ranks)
    except ConfigError as error:  # the times are good, and must not be lost to this
        return replace(result, warnings=[*result.warnings, f"There is no diagnosis: {error}"])
    return replace(result, diagnosis=diagnosis, warnings=[*result.warnings, *diagnosis.warnings])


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


def conclude(
    jobs: Sequence[PlannedJob], fresh: Sequence[PlannedJob], root: Root, progress: Progress
) -> None:
    """What follows the last launch. `fresh` are the jobs that this command has run."""
    if jobs and jobs[0].directory.path != root.path:
        write_report([planned.result() for planned in jobs], root.path)
    send_to_wandb([planned.result() for planned in fresh], root.path, progress.say)


def current_commit() -> str | None:
    """Of the folder that the command was run in: the user's project."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout.strip()
    return None
