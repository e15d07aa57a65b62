"""task=script: timing a user's own training script or command, unmodified."""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from expbench.config.effects import keys_of
from expbench.config.keys import flatten, updated
from expbench.config.schema import Job
from expbench.config.script import MEASURING_KEYS, arguments
from expbench.config.script_keys import CHANGE_OF
from expbench.config.strategies import Unused
from expbench.results.directory import RunDirectory, quoted_last_lines
from expbench.results.records import JobRecords, LaunchRequest
from expbench.results.schema import Result
from expbench.script.checking.records import CHANGED
from expbench.script.checking.verdict import Verdict
from expbench.train.stepped import SteppedTask
from expbench.train.summary.launch import TrainLaunch

_CHANGED_GROUPS = ("compiler", "parallelism", "data")


class ScriptTask(SteppedTask):
    settings = ("script", "profiler", "train", "revision", *_CHANGED_GROUPS, "verify")
    rank_module = "expbench.script.agent"
    has_agent = True
    hung_step = hung_start_up = "The script took no optimizer step for"

    def conflicts(self, job: Job) -> Iterator[str]:
        yield from super().conflicts(job)
        if job.processes > 1 and not job.script.torchrun:
            yield "script.torchrun=false runs one plain process: use world_size=1."

    def preloaded(self, job: Job) -> Iterable[str]:
        if job.script.command:  # it imports its own torch, and ours only serves its store
            return ["expbench.launch.peers"] if job.processes > 1 else []
        return [*super().preloaded(job), "expbench.script.process", "expbench.script.rank"]

    def needs_verification(
        self, job: Job, directory: RunDirectory, records: JobRecords[TrainLaunch]
    ) -> bool:
        return bool(job.script.changes and Verdict(job, directory).probe_of_a_check)

    def read_verification(self, directory: RunDirectory) -> None:
        """It follows from the probes, which are read when they are needed."""

    def prepare(
        self, job: Job, request: LaunchRequest, records: JobRecords[TrainLaunch]
    ) -> LaunchRequest:
        ranks = len(records.launches[0].series.pids) if records.launches else None
        verdict = Verdict(job, RunDirectory(Path(request.directory)))
        is_check = request.launch == "verify"
        probe = verdict.probe_of_a_check if is_check else verdict.probe_of_a_timed_launch
        changes = verdict.applied if (probe or CHANGED).startswith(CHANGED) else ()
        request = replace(request, ranks=ranks, probe=probe, changes=changes)
        return super().prepare(job, request, records)

    def unused(self, job: Job) -> Unused:
        yield from super().unused(job)
        yield "profiler.graph", "on a script"
        for key in flatten(job):
            is_used = key in MEASURING_KEYS or CHANGE_OF.get(key) in job.script.changes
            if key.partition(".")[0] in ("train", *_CHANGED_GROUPS) and not is_used:
                yield key, "on a script"
        if not job.compiler.backend:
            yield keys_of("compiler", "mode scope dynamic fullgraph"), "without compiler=inductor"

    def out_of_memory_fix(self, job: Job) -> str:
        return "Give the script a smaller batch or model."

    def quoted_output(self, log: Path) -> str:
        return quoted_last_lines(log)

    def read_launch(self, job: Job, directory: RunDirectory, launch: int) -> TrainLaunch:
        """script.samples_per_rank or script.samples_per_step overrides the counted samples."""
        job, script = _with_ranks(job, directory.ranks_saved(launch)), job.script
        record = super().read_launch(job, directory, launch)
        stated = (script.samples_per_rank or 0) * job.processes or script.samples_per_step
        return replace(record, samples_per_step=stated or record.samples_per_step)

    def summarize(
        self, result: Result, job: Job, directory: RunDirectory, records: JobRecords[TrainLaunch]
    ) -> Result:
        if job.script.changes:
            verdict = Verdict(job, directory)
            if result.status == "oom" and verdict.go_on_without_untouched():
                result = replace(result, status="running", error=None)
            result = verdict.added_to(result)
            if result.status in ("skipped", "mismatch"):  # its times would be of something else
                return result
        if records.launches:
            job = _with_ranks(job, len(records.launches[0].series.pids))
            result = result.with_config({"world_size": job.processes})
        return super().summarize(result, job, directory, records)

    def describe(self, job: Job, ranks: str) -> str:
        program = job.script.command or [job.model.name]
        if job.script.is_started_once and job.processes == 1:  # its ranks are not known yet
            ranks = job.device
        return f"{shlex.join([*program, *arguments(job.script)])}, on {ranks}"


def _with_ranks(job: Job, found: int) -> Job:
    """A script that is started once may start any number of ranks."""
    return updated(job, {"world_size": found}) if job.processes == 1 else job
