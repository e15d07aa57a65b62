"""Starting `expbench tune`: its space, its predictions, and the jobs that size its cluster."""

import shutil
import time
from collections.abc import Sequence
from contextlib import closing

from expbench.config.errors import ConfigError, Conflict
from expbench.config.hardware import Profile
from expbench.config.hydra.compose import Composer, sweep_directory
from expbench.config.keys import parse_override, updated
from expbench.config.resolve import Resolved
from expbench.config.schema import Job
from expbench.config.validate import hardware_profile
from expbench.hardware.devices import is_same_device
from expbench.launch.task import task_of
from expbench.prediction.resolve import resolve_for
from expbench.report.wandb import require_wandb
from expbench.results.manifest import RootDirectory, refuse_used
from expbench.results.units import shown_path
from expbench.sweep.command import with_sweep_dir
from expbench.sweep.dispatch import Dispatcher
from expbench.sweep.plan import PlannedJob
from expbench.sweep.progress import Progress
from expbench.sweep.queue import plan_submissions
from expbench.tune.budget import Budget
from expbench.tune.candidates import WITHOUT_BATCH, SpaceBuilder
from expbench.tune.estimates import Estimator
from expbench.tune.files import START, Space, Trial, TuningState
from expbench.tune.kind import TuneKind
from expbench.tune.report import introduction
from expbench.tune.script_estimates import ScriptEstimator
from expbench.tune.search import Search, ranked_by_prediction
from expbench.tune.space import fixed_keys
from expbench.tune.trials import measuring, plan_trial, save_trials

_SEARCH_KEYS = ("budget_s", "margin_pct", "repeats", "verify", "tune.memory_gib")
# The shares of the budget at which planning and predicting end.
_SHARES_OF_A_SEARCH, _SHARES_WITHOUT_LAUNCHES = (0.15, 0.2), (0.4, 0.95)
_PREDICTING_S = 120  # without a budget
_PROBING_SHARE = 0.4  # of the budget; a prediction still running then is abandoned
_TIME_LIMIT_SHARE = 0.85  # of cluster.time_min, if there is no other budget
_FREE_WHILE_IDLE = ("local", "ssh", "mpi")  # clusters that cost nothing to start early


class TuneCommand:
    def __init__(self, composer: Composer, overrides: Sequence[str], progress: Progress) -> None:
        overrides = with_sweep_dir(overrides)
        self._composer, self._progress = composer, progress
        self._master = composer.master(overrides)
        if (grid := composer.expand(self._master)) is None or self._master.hydra.callbacks:
            raise ConfigError("tune makes its own jobs: remove hydra/sweeper and hydra.callbacks.")
        self._asked = self._compose(grid[0])
        self._given = composer.chosen_keys(grid[0])
        self._grid = _without_search_keys(grid)
        _check(self._asked)
        self._dispatcher = Dispatcher(progress)
        self._absent: Profile | None = None  # the `hardware=` profile, if the cluster lacks it
        self.kind = TuneKind(RootDirectory(sweep_directory(self._master)))
        self.kind.begin(["tune", *overrides, *composer.flags], composer.command)
        self.has_folder = False

    def execute(self, started: float) -> None:
        """`started` is when the budget began."""
        asked, budget_s = self._asked, _budget_s(self._asked)
        budget, root = Budget(budget_s, started), self.kind.root
        refuse_used([root.path], "hydra.sweep.dir")
        with closing(self._dispatcher):
            space, jobs = self._plan(budget)
            state = TuningState(budget_s)
            for line in introduction(space, state):
                self._progress.tell(line)
            if space.predicted_for:
                state.ranking, state.excluded = ranked_by_prediction(space)
            else:
                search = Search(space, jobs, [], {})
                state.excluded = search.excluded
                first = _first_trials(search, jobs)
                state.trials = [Trial(str(n), index) for n, index in enumerate(first)]
            planned = {
                each.folder: plan_trial(
                    root, space, each, measuring(space, each.candidate, budget_s)
                )
                for each in state.trials
            }
            starting = list(planned.values())
            _require_one_cluster(starting, root)
            if asked.cluster.dry_run:
                for text in self._dispatcher.dry_run(starting, root):
                    self._progress.say(f"\n{text}")
                return
            self._dispatcher.check(starting, root)
            with root.claimed("hydra.sweep.dir"):
                space.write(root.path)
                state.spent_s, state.is_finished = budget.spent_s, not planned
                save_trials(self.kind, state, planned)
                self.has_folder = True
                try:
                    if planned:
                        self._progress.say(f"Running in {shown_path(root.path)}")
                        self._dispatcher.run(starting, self.kind)
                        self._dispatcher.close()
                finally:
                    self.kind.conclude(starting, self._progress)

    def _plan(self, budget: Budget) -> tuple[Space, list[Job]]:
        asked = self._asked
        is_measured = not asked.hardware or asked.cluster.name != "local"
        deadline = budget.time_at(_PROBING_SHARE if is_measured else 1)
        is_script_for_a_profile = bool(asked.hardware) and not asked.has_workload
        kind = ScriptEstimator if is_script_for_a_profile else Estimator
        with closing(kind(asked, deadline)) as estimator:
            if asked.hardware and not self._is_available(
                hardware_profile(asked.hardware), estimator
            ):
                self._absent = hardware_profile(asked.hardware)
                _require_predictable(asked, self._absent)
            grid = self._grid
            if self._absent and isinstance(estimator, ScriptEstimator) and len(grid) == 1:
                grid = estimator.set_ups(grid[0], self._resolved_job, self._absent)
            builder = SpaceBuilder(self._composer, self._compose, self._resolve, grid, estimator)
            if not self._absent and (shape := builder.shape).cluster.name in _FREE_WHILE_IDLE:
                cluster = self._dispatcher.cluster(shape)
                cluster.check([shape])
                cluster.preload(shape, task_of(shape).rank_module, takes_turns=True)
            planned, predicted = _SHARES_WITHOUT_LAUNCHES if self._absent else _SHARES_OF_A_SEARCH
            space = builder.build(self._progress, budget.time_at(planned))
            self._add_settings(space)
            if self._absent and space.other_microbatch_sizes:  # no launch will check it
                space.loss_couples_samples = estimator.loss_couples_samples(builder.shape)
            profile = self._absent or estimator.assumed_profile(builder.shape)
            until = budget.time_at(predicted)
            if not budget.is_limited:
                until = time.monotonic() + _PREDICTING_S
            estimator.predict_all(space, builder.jobs, profile, until, self._progress)
        return space, builder.jobs

    def _add_settings(self, space: Space) -> None:
        asked, fixed = self._asked, fixed_keys(self._asked, self._given)
        space.memory_gib, space.margin = asked.tune.memory_gib, asked.margin
        space.repeats = int(asked.repeats) if "repeats" in fixed and not asked.is_adaptive else None
        space.verify = asked.verify if "verify" in fixed else None
        space.fixed = sorted(fixed)
        if not any(key.startswith("profiler") for key in fixed):  # then nothing is traced
            for each in space.candidates:
                each.warnings = [x for x in each.warnings if x.kind != "untraced_ranks"]
        if self._absent:
            space.predicted_for = self._absent.name
            for each in space.candidates:  # cluster warnings are about this machine, which is idle
                each.warnings = [x for x in each.warnings if not x.message.startswith("cluster.")]

    def _is_available(self, profile: Profile, estimator: Estimator) -> bool:
        """Whether the job's cluster is of the hardware that it names."""
        job = updated(self._asked, WITHOUT_BATCH)
        if job.cluster.name == "slurm" and not (shutil.which("sbatch") or job.cluster.dry_run):
            return False
        try:
            job, _ = self._dispatcher.cluster(job).resolve(job)
        except Conflict:
            return False
        if job.device != profile.device or job.cluster.name != "local":
            return job.device == profile.device
        if job.device == "cpu":
            return job.processes <= max(profile.gpus_per_node, 2)
        name, _ = estimator.gpu(job) or ("", 0)
        return is_same_device(profile.device_name, name)

    def _compose(self, overrides: Sequence[str]) -> Job:
        return self._composer.job(self._master, overrides, 0).job

    def _resolved_job(self, overrides: Sequence[str]) -> Job:
        return self._resolve(self._compose(overrides))[0]

    def _resolve(self, job: Job) -> Resolved:
        if self._absent:
            return resolve_for(job, self._absent)[0], []
        return self._dispatcher.cluster(job).resolve(job)


def _without_search_keys(grid: Sequence[Sequence[str]]) -> list[list[str]]:
    """The overrides of each set-up, as its own command would have them."""
    for overrides in grid:
        for override in overrides:
            if (key := parse_override(override)[0]) in _SEARCH_KEYS and override not in grid[0]:
                raise ConfigError(f"{key} holds for the whole search: give it one value.")
    return [[x for x in each if parse_override(x)[0] not in _SEARCH_KEYS] for each in grid]


def _budget_s(job: Job) -> float | None:
    if not (job.cluster.name == "slurm" and (minutes := job.cluster.time_min)):
        return job.budget_s
    if (job.budget_s or 0) > 60 * minutes:
        raise ConfigError(
            f"Slurm would end the search before its budget_s={job.budget_s:g}: lower that, or "
            f"raise cluster.time_min={minutes}."
        )
    return job.budget_s or 60 * minutes * _TIME_LIMIT_SHARE


def _require_one_cluster(jobs: Sequence[PlannedJob], root: RootDirectory) -> None:
    names = {each.job.cluster.name for each in jobs}
    if len(names) > 1:
        raise ConfigError("tune runs on one cluster: give cluster one value.")
    if names == {"slurm"} and len(plan_submissions(jobs, root)) > 1:
        raise ConfigError(
            "tune runs in one Slurm allocation: give every set-up the same partition, limits and "
            "cluster.setup, without cluster.allocation=job."
        )


def _check(job: Job) -> None:
    if job.cluster.name == "external":
        raise ConfigError(
            "cluster=external is one launch of one job: to tune, start expbench once, with "
            "cluster=local, slurm, ssh or mpi."
        )
    if job.wandb.project:
        require_wandb()


def _require_predictable(job: Job, profile: Profile) -> None:
    for what, applies in {
        "Another revision": job.revision,
        "train.batch_size=max": job.wants_largest_batch,
    }.items():
        if applies:
            raise ConfigError(
                f"{what} has to be launched to be tuned, and this cluster is not hardware="
                f"{profile.name}: leave hardware out, or name the cluster that has it."
            )


def _first_trials(search: Search, jobs: Sequence[Job]) -> list[int]:
    """The starting set-up, and one per other cluster shape, so that the allocation fits all."""
    promise = search.promise()
    order = sorted(promise, key=lambda index: (index != START, -promise[index]))
    if not order and (smallest := search.smallest()) is not None:
        order = [smallest]
    by_shape: dict[str, int] = {}
    for index in order:
        job = jobs[index]
        shape = None if job.cluster.name == "local" else (job.processes, job.device, job.cluster)
        by_shape.setdefault(repr(shape), index)
    return list(by_shape.values())
