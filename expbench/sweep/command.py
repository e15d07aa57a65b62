"""Executing one command, a single run or a sweep, from its overrides to its results."""

import os
import shlex
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, RunMode

from expbench.compare.work import objective
from expbench.compat.hydra_internals import Callbacks
from expbench.config.commands import split_command
from expbench.config.errors import ConfigError
from expbench.config.hydra.compose import (
    Composed,
    Composer,
    own_hydra_state,
    sweep_directory,
    task_overrides,
)
from expbench.config.hydra.explain import explained
from expbench.config.hydra.sweepers import aim_at_highest_throughput, value_without_a_speed
from expbench.config.yaml_text import to_yaml
from expbench.launch.clusters.launchers import is_under_torchrun
from expbench.results.collection import Results
from expbench.results.directory import write_atomically
from expbench.results.manifest import RootDirectory, refuse_used
from expbench.sweep.dispatch import Dispatcher
from expbench.sweep.kind import Kind, Word
from expbench.sweep.memory_check import warn_if_too_large
from expbench.sweep.plan import PlannedJob, Planner
from expbench.sweep.progress import Progress
from expbench.sweep.publish import publish

Batch = tuple[Sequence[Sequence[str]], int]  # each job's overrides, and the first job's number


def run(
    overrides: Iterable[str] | str = (),
    *,
    config_dir: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> Results:
    """Runs one job, or a sweep if an override lists several values, as the command line would.

    Raises ConfigError for bad input. A job that fails raises nothing: see its `status`.
    """
    words = shlex.split(overrides) if isinstance(overrides, str) else list(overrides)
    words, script = split_command(words)
    settings = [word for word in words if word not in ("-m", "--multirun")]
    with own_hydra_state():
        composer = Composer(
            config_dir=os.fspath(config_dir) if config_dir else None, command=script
        )
        command = Command(composer, settings, Progress(quiet))
        command.execute(multirun=settings != words or command.lists_several_values())
        return command.results()


def with_sweep_dir(overrides: Sequence[str]) -> list[str]:
    """Lets hydra.run.dir name the folder of a command that always runs as a sweep."""
    return [each.replace("hydra.run.dir=", "hydra.sweep.dir=", 1) for each in overrides]


class Command:
    def __init__(self, composer: Composer, overrides: Sequence[str], progress: Progress) -> None:
        if is_under_torchrun() and not any(each.startswith("cluster=") for each in overrides):
            overrides = ["cluster=external", *overrides]
        self._composer, self._overrides_typed = composer, overrides
        self._progress = progress
        self._master = composer.master(overrides)
        with explained():
            self._callbacks = Callbacks(self._master)
        self._planner = Planner()
        self._dispatcher = Dispatcher(progress)
        self._planned: dict[int | None, tuple[Composed, PlannedJob]] = {}  # by job number
        self._written: list[PlannedJob] = []  # the jobs whose folders exist
        self._manifest_size = 0  # the number of jobs in the manifest on disk
        self._root_lock = ExitStack()
        self.kind = Kind(RootDirectory(Path()))  # until the folder is known

    @property
    def root(self) -> RootDirectory:
        return self.kind.root

    def lists_several_values(self) -> bool:
        grid = self._composer.expand(self._master)
        return grid is None or len(grid) > 1

    def execute(self, multirun: bool) -> None:
        is_sweep = multirun or self._master.hydra.mode == RunMode.MULTIRUN
        self._execute(self._sweep if is_sweep else self._single_run)

    def results(self) -> Results:
        return Results(planned.result() for planned in self._written)

    def _execute(self, work: Callable[[], None]) -> None:
        with self._root_lock:
            try:
                with closing(self._dispatcher):
                    work()
            except KeyboardInterrupt:
                self._conclude([])
                raise
            self._conclude(self._written)

    def _conclude(self, ran: Sequence[PlannedJob]) -> None:
        if self._written:
            self.kind.conclude(ran, self._progress)

    def _single_run(self) -> None:
        composed, planned = self._plan(task_overrides(self._master), None)
        config, name = composed.config or self._master, self._composer.config_name
        self.kind = Kind(RootDirectory(composed.directory))
        self._raise_if_all_skipped()
        if self._dispatcher.cluster(planned.job).serve_another_driver(planned.job):
            return
        if self._preflight("hydra.run.dir"):
            return
        self._claim("hydra.run.dir", self._overrides_typed)
        self._callbacks.on_run_start(config=config, config_name=name)
        (returned,) = self._run([(composed, planned)])
        self._callbacks.on_run_end(config=config, config_name=name, job_return=returned)

    def _sweep(self) -> None:
        master, name = self._master, self._composer.config_name
        self.kind = Kind(RootDirectory(sweep_directory(master)))
        # A grid is known up front, so check every job now, however the sweeper batches them later.
        if grid := self._composer.expand(master):
            for number, overrides in enumerate(self._progress.counting("Planning", grid)):
                self._plan(overrides, number)
            self._raise_if_all_skipped()
            if self._preflight("hydra.sweep.dir"):
                return
        elif master.cluster.dry_run or not master.cluster.wait:
            raise ConfigError(
                "This sweeper needs each result to choose the next job: "
                "use cluster.wait=true and cluster.dry_run=false."
            )
        for warning in aim_at_highest_throughput(master):
            self._progress.say(f"warning: {warning}")
        context = HydraContext(self._composer.hydra.config_loader, self._callbacks)
        saveable = self._planner.secrets.in_master(master)  # the sweeper writes multirun.yaml
        with explained():
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=context, task_function=self._run_batch, config=saveable
            )
        self._claim("hydra.sweep.dir", ["-m", *self._overrides_typed])
        self._callbacks.on_multirun_start(config=master, config_name=name)
        with explained():
            sweeper.sweep(arguments=task_overrides(master))
        self._callbacks.on_multirun_end(config=master, config_name=name)

    def _run_batch(self, batch: Batch) -> list[JobReturn]:
        """Runs one batch of a sweep. The Hydra launcher plugin calls this."""
        job_overrides, first = batch
        jobs = [self._plan(overrides, n) for n, overrides in enumerate(job_overrides, start=first)]
        if len(self._planned) > self._manifest_size:
            refuse_used([composed.directory for composed, _ in jobs], "hydra.sweep.dir")
            warn_if_too_large([planned for _, planned in jobs])
            self._dispatcher.check([planned for _, planned in jobs], self.root)
            self._write_manifest()
        return self._run(jobs)

    def _plan(
        self, overrides: Sequence[str], number: int | None, folder: str | None = None
    ) -> tuple[Composed, PlannedJob]:
        if number not in self._planned:
            composed = self._composer.job(self._master, overrides, number, folder)
            if number is not None and composed.job.cluster.name == "external":
                raise ConfigError(
                    "cluster=external is one launch of one job: to sweep, start expbench once, "
                    "with cluster=local, slurm, ssh or mpi."
                )
            parent = composed.directory.parent if number is None else self.root.path
            name = os.path.relpath(composed.directory, parent)
            planned = self._planner.plan(composed, name, self._dispatcher.cluster(composed.job))
            self._planned[number] = composed, planned
        return self._planned[number]

    @property
    def _jobs(self) -> list[PlannedJob]:
        return [planned for _, planned in self._planned.values()]

    def _raise_if_all_skipped(self) -> None:
        jobs = self._jobs
        if not any(planned.runs for planned in jobs):
            assert jobs[0].blank.error is not None
            prefix = f"None of the {len(jobs)} jobs can run.\n" if len(jobs) > 1 else ""
            raise ConfigError(prefix + jobs[0].blank.error.message)

    def _preflight(self, key: str, takes_turns: bool = False) -> bool:
        """Returns whether this is a dry run. `key` is the setting that chose the folder."""
        if not any(planned.job.cluster.dry_run for planned in self._jobs):
            refuse_used([self.root.path], key)  # first: a runner that is importing is slow to stop
            self._dispatcher.warm_up(self._jobs, takes_turns)
        warn_if_too_large(self._jobs)
        return self._print_if_dry_run()

    def _print_if_dry_run(self) -> bool:
        """Prints what a dry run would request, and returns whether this is a dry run."""
        dry = [planned for planned in self._jobs if planned.job.cluster.dry_run]
        if dry:
            self._progress.announce([planned.blank for planned in dry], directory=None)
            for text in self._dispatcher.dry_run(dry, self.root):
                self._progress.say(f"\n{text}")
        return bool(dry)

    def _claim(self, key: str, words: Sequence[Word]) -> None:
        """`words` are the command's arguments, for `expbench list`."""
        self.kind.begin([*words, *self._composer.flags], self._composer.command)
        directories = [planned.directory.path for planned in self._jobs]
        refuse_used([self.root.path, *directories], key)
        self._dispatcher.check(self._jobs, self.root)
        self._root_lock.enter_context(self.root.claimed(key))
        self._write_manifest()

    def _write_manifest(self) -> None:
        self.kind.write_manifest(self._jobs)
        self._manifest_size = len(self._planned)

    def _run(self, jobs: Sequence[tuple[Composed, PlannedJob]]) -> list[JobReturn]:
        for composed, planned in self._progress.counting("Writing folders", jobs):
            self._write_directory(composed, planned)
            if composed.config:
                self._callbacks.on_job_start(config=composed.config, task_function=self._run_batch)
        self._progress.announce([planned.blank for _, planned in jobs], self.root.path)
        self._dispatcher.run([planned for _, planned in jobs], self.kind)

        fallback = value_without_a_speed(self._master)
        returns = [_job_return(composed, planned, fallback) for composed, planned in jobs]
        for (composed, _), returned in zip(jobs, returns, strict=True):
            if composed.config:
                self._callbacks.on_job_end(config=composed.config, job_return=returned)
        return returns

    def _write_directory(self, composed: Composed, planned: PlannedJob) -> None:
        directory = planned.directory
        for name, content in composed.files.items():
            has_secrets = planned.secrets.variables
            text = to_yaml(self._planner.secrets.in_config(content) if has_secrets else content)
            write_atomically(directory.path / name, text.encode())
        directory.write_job(planned.stored_job)
        publish(planned.blank, directory)
        self._written.append(planned)


def _job_return(composed: Composed, planned: PlannedJob, fallback: float) -> JobReturn:
    """Builds Hydra's JobReturn, whose value is the job's speed, or `fallback`.

    The status is never FAILED, which would make Hydra abort the whole sweep.
    """
    result = (planned.duplicate_of or planned).result()
    returned = JobReturn(
        overrides=composed.overrides,
        cfg=composed.config,
        working_dir=str(composed.directory),
        task_name="expbench",
        status=JobStatus.COMPLETED,
    )
    returned.return_value = (objective(result) if result.status == "ok" else None) or fallback
    return returned
