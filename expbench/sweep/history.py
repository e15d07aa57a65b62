"""A running job: the records of its launches so far, and the result that follows from them."""

import os
import platform
from dataclasses import asdict, replace
from importlib import metadata
from typing import Any

from expbench.config.references import edited_files, source_hashes
from expbench.config.secret_variables import mask_for
from expbench.config.warnings import JobWarning
from expbench.launch.nccl import network_in
from expbench.launch.task import task_of
from expbench.results.migrate import outdated_definitions
from expbench.results.records import JobRecords, Launch, LaunchRequest
from expbench.results.schema import OPEN, Environment, Error, Memory, Result, Status
from expbench.results.warnings import launches_added_elsewhere
from expbench.sweep.batch_search import with_batch_size, with_batch_size_in
from expbench.sweep.plan import PlannedJob
from expbench.sweep.publish import publish
from expbench.train.summary.job import with_environment

# These cannot be derived again from the launch records, so they are kept on resume.
_KEPT_WARNINGS = ("whole_launches", "launches_added_elsewhere", "failed_after_timing")


class JobHistory:
    """Each launch's files are read once, and result.json is rewritten after each launch."""

    def __init__(self, planned: PlannedJob, commit: str | None, shares_cache: bool = False) -> None:
        self.needs_batch_size = planned.wants_largest_batch
        self.seconds = 0.0  # the wall time of its latest round
        self.checks_loss = False  # whether to test if the microbatch size changes the loss
        self.skipped_profiles: tuple[str, ...] = ()
        self._shares_cache = shares_cache
        self.job, self.directory = planned.job, planned.directory
        self.task = task_of(planned.job)
        self.records = JobRecords[Any]()
        self.result = self._blank = planned.blank
        self._source_hashes = source_hashes(self.job)
        self._commit = self.job.revision or commit
        self._environment: Environment | None = None
        self._attempt: Result | None = None
        self._warnings: list[JobWarning] = []
        if planned.is_extended:
            self._restore(planned)

    @property
    def is_open(self) -> bool:
        return self.result.status in OPEN

    @property
    def launches(self) -> int:
        return len(self.records.launches)

    @property
    def has_taken_turns(self) -> bool:
        return any(launch.turns for launch in self.result.launches)

    @property
    def needs_verification(self) -> bool:
        return self.task.needs_verification(self.job, self.directory, self.records)

    @property
    def launches_left(self) -> int | None:
        """The launches still to run, including verification. None with repeats=auto."""
        if not isinstance(repeats := self.job.repeats, int):
            return None
        return max(0, repeats - self.launches) + self.needs_verification

    def request(self, round_name: str | None) -> LaunchRequest:
        """The job's next launch. Verification is first, so that no incorrect job is timed."""
        launch: Launch = "verify" if self.needs_verification else self.launches
        # Verification compiles too, but the first timed launch must start with a cold cache.
        keeps_cache = bool(self.launches) if launch == "verify" else self.launches_left != 1
        request = LaunchRequest(
            str(self.directory.path), launch, self.task.rank_module, keeps_cache
        )
        request = replace(request, round=round_name, shares_compile_cache=self._shares_cache)
        request = replace(
            request, checks_loss=self.checks_loss, skipped_profiles=self.skipped_profiles
        )
        return self.task.prepare(self.job, request, self.records)

    def set_batch_size(self, size: int) -> None:
        """Gives a job of train.batch_size=max the size that was found."""
        self.job, self.needs_batch_size = with_batch_size(self.job, size), False
        self.directory.write_job(with_batch_size(self.directory.read_job(), size))
        blank = self._blank
        self.result = self._blank = replace(
            blank,
            config=asdict(with_batch_size(blank.job, size)),
            command=with_batch_size_in(blank.command, size),
        )

    def keep_memory_of(self, attempt: Result) -> None:
        """For a job of train.batch_size=max whose smallest batch does not fit."""
        self._attempt = attempt

    def has_saved(self, launch: Launch) -> bool:
        return launch != "verify" and self.directory.has_launch(launch, self.job.processes)

    def append(self, launch: Launch) -> None:
        """Reads the records of a launch that has succeeded."""
        if launch == "verify":
            self.records.verification = self.task.read_verification(self.directory)
        else:
            self.records.launches.append(self.task.read_launch(self.job, self.directory, launch))

    def read_environment(self) -> None:
        if environment := self.directory.read_environment():
            if self._commit:
                environment.git_commit = self._commit.removesuffix("-dirty")
                environment.git_dirty = self._commit.endswith("-dirty")
            for node in environment.nodes:
                node.transport = network_in(self.directory.log_file(node.ranks[0]))
            environment.slurm_job = os.environ.get("SLURM_JOB_ID")
            self._environment = environment

    def warn(self, warning: JobWarning) -> None:
        self._warnings.append(warning)

    def publish(self, status: Status, error: Error | None = None) -> None:
        """Writes the result. The task may override the status, as when verification fails."""
        error = error and replace(error, message=mask_for(self.job)(error.message))
        result = replace(self._blank, status=status, error=error, source_hashes=self._source_hashes)
        result = result.with_warnings(self._warnings)
        if self._environment:
            result = with_environment(result, self.job, self._environment)
        self.result = self.task.summarize(result, self.job, self.directory, self.records)
        if attempt := self._attempt:
            self.result.out_of_memory = attempt.out_of_memory
            self.result.memory = Memory(attempt.memory.peak_bytes)
        publish(self.result, self.directory)

    def _restore(self, planned: PlannedJob) -> None:
        stored = planned.result()
        if self.needs_batch_size and not stored.job.wants_largest_batch:
            self.set_batch_size(stored.job.batch_size)
        if stored.verification:
            self.append("verify")
        saved = self.directory.launches_saved(self.job.processes)
        for launch in range(max(stored.launches_done, saved)):
            self.append(launch)
        self._environment = stored.environment
        if not stored.environment:  # the driver was killed in the first launch
            self.read_environment()
        pairs = map(JobWarning, stored.warning_kinds, stored.warnings)
        self._warnings = [each for each in pairs if each.kind in _KEPT_WARNINGS]
        if outdated_definitions(stored):
            self.warn(launches_added_elsewhere("expbench's way of measuring"))
        self._source_hashes = stored.source_hashes or self._source_hashes
        for file in edited_files(stored.source_hashes):
            self.warn(launches_added_elsewhere(file))
        if (before := stored.environment) is not None:
            if before.git_commit != ((self._commit or "").removesuffix("-dirty") or None):
                self.warn(launches_added_elsewhere("the project's git commit"))
            has_own_python = self.job.cluster.python or self.job.script.command
            if self.job.cluster.name == "local" and not has_own_python:
                ours = metadata.version("torch").partition("+")[0]
                if before.versions["torch"].partition("+")[0] != ours:
                    self.warn(launches_added_elsewhere("the version of torch"))
                if before.hostname != platform.node():
                    self.warn(launches_added_elsewhere("the machine"))
        self.publish("running")
