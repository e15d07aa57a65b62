"""What the tasks that time training steps share: their records, summary and diagnosis."""

from collections.abc import Iterator
from dataclasses import replace

from expbench.config.effects import keys_of
from expbench.config.errors import ConfigError
from expbench.config.schema import Job
from expbench.config.strategies import Unused
from expbench.config.warnings import JobWarning, untraced_ranks
from expbench.launch.task import Task
from expbench.results import warnings
from expbench.results.directory import RunDirectory
from expbench.results.records import JobRecords, LaunchRequest, RankRecord
from expbench.results.schema import OPEN, Result
from expbench.train.summary.job import summarize, with_verification
from expbench.train.summary.launch import TrainLaunch, merge_ranks


class SteppedTask(Task[TrainLaunch]):
    takes_turns = True

    def conflicts(self, job: Job) -> Iterator[str]:
        profiler = job.profiler
        if profiler.nsys and job.device != "cuda":
            yield f"profiler=nsys needs CUDA, and the device is {job.device}: use profiler=trace."
        if profiler.nsys and (profiler.trace or profiler.memory):
            yield "Nsight Systems and torch's profiler cannot share a GPU: use profiler=nsys alone."
        if job.profiled_ranks[-1] >= job.processes and not job.script.is_started_once:
            yield (
                f"profiler.ranks names rank {job.profiled_ranks[-1]}, but "
                f"world_size={job.processes}: use ranks 0 to {job.processes - 1}."
            )

    def warnings(self, job: Job) -> Iterator[JobWarning]:
        profiler = job.profiler
        if profiler.trace and not profiler.ranks and job.processes > profiler.max_ranks:
            yield untraced_ranks(profiler.max_ranks, job.processes)

    def unused(self, job: Job) -> Unused:
        profiler, reason = job.profiler, "without a trace: use profiler=trace"
        if not profiler.trace:
            yield keys_of("profiler", "shapes stacks"), reason
        if not (profiler.trace or profiler.nsys):
            yield keys_of("profiler", "wait warmup steps"), reason
        if not (profiler.trace or profiler.nsys or profiler.memory):
            yield keys_of("profiler", "ranks max_ranks"), reason
        if profiler.ranks:
            yield "profiler.max_ranks", "when profiler.ranks is set"
        if job.device == "cpu" and job.train.sync == "window":
            yield "train.sync", "on CPU, where every operator has finished when it returns"
        if job.train.steps:
            yield "train.duration_s", "when train.steps is set"

    def prepare(
        self, job: Job, request: LaunchRequest, records: JobRecords[TrainLaunch]
    ) -> LaunchRequest:
        if records.launches:
            first = records.launches[0]
            return replace(request, steps=first.steps, pipeline=first.pipeline)
        if records.verification:
            return replace(request, pipeline=records.verification.pipeline)
        return request

    def read_launch(self, job: Job, directory: RunDirectory, launch: int) -> TrainLaunch:
        return merge_ranks(directory.read_records(launch, job.processes, RankRecord))

    def summarize(
        self, result: Result, job: Job, directory: RunDirectory, records: JobRecords[TrainLaunch]
    ) -> Result:
        if records.verification:
            result = with_verification(result, records.verification)
        result = summarize(result, job, records.launches)
        if result.status == "oom" and result.error:
            from expbench.diagnose.memory.jobs import out_of_memory_of  # late, as below

            result = replace(result, out_of_memory=out_of_memory_of(directory, result.error))
        if not (records.launches and job.profiler.trace) or result.status in OPEN:
            return result
        # Imported late, because numpy would slow down `status` and every config error.
        from expbench.diagnose.trace.merge import merge_traces
        from expbench.diagnose.trace.runs import diagnose_job

        try:
            diagnosis = diagnose_job(directory, result, self)
            merge_traces(directory, job.profiled_ranks)
        except ConfigError as error:  # a bad trace must not lose the step times
            return result.with_warnings([warnings.no_diagnosis(str(error))])
        limitations = map(warnings.diagnosis, diagnosis.warnings)
        return replace(result, diagnosis=diagnosis).with_warnings(limitations)
