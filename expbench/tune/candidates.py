"""Composing the set-ups of `expbench tune`, and finding which of them can run."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

from expbench.config.errors import ConfigError, Conflict
from expbench.config.hydra.compose import Composer
from expbench.config.keys import flatten, parse_override, spell, updated
from expbench.config.limits import LOSS_CHUNKS
from expbench.config.resolve import Resolved
from expbench.config.schema import GROUPS, Job
from expbench.config.secret_variables import SecretVariables
from expbench.results.collection import setting
from expbench.results.prediction import Traits
from expbench.sweep.plan import as_asked, blank_result, command_line, resolved
from expbench.sweep.preflight import check_backend
from expbench.sweep.progress import Progress
from expbench.sweep.tasks import identity
from expbench.tune.estimates import Estimator
from expbench.tune.files import START, Candidate, Space
from expbench.tune.space import KEYS, fixed_keys, meshes, variants

Item = TypeVar("Item")

_ALWAYS_PLANNED = 500  # this many set-ups are composed, however small the budget
_BATCH, _GLOBAL_BATCH = "train.batch_size", "train.global_batch_size"
WITHOUT_BATCH = dict.fromkeys((_BATCH, _GLOBAL_BATCH, "train.microbatches"))
_CHANGES_THE_LOSS = (
    "Its BatchNorm or contrastive loss would see another number of samples, which changes the "
    "training. To try it all the same, list the values of train.microbatches."
)


class SpaceBuilder:
    """`grid` has the overrides of each listed set-up. If it has only one, variants are added."""

    def __init__(
        self,
        composer: Composer,
        compose: Callable[[Sequence[str]], Job],
        resolve: Callable[[Job], Resolved],
        grid: Sequence[Sequence[str]],
        estimator: Estimator,
    ) -> None:
        self._composer, self._compose, self._resolve = composer, compose, resolve
        self._grid, self._estimator = grid, estimator
        self._asked, self._secrets = compose(grid[0]), SecretVariables()
        self._candidates: list[Candidate] = []
        self._identities: set[str] = set()  # of the candidates, to drop duplicates
        self._by_groups: dict[tuple[str, ...], dict[str, Any]] = {}  # settings by config groups
        self._unplanned, self._is_model_unknown = 0, False
        self.jobs: list[Job] = []  # one per candidate; resolved, unless it cannot run

    @cached_property
    def shape(self) -> Job:
        """The first set-up that resolves. All get its global batch, which it need not divide."""
        conflicts = []
        for job in map(self._compose, self._grid):
            try:
                if not (total := job.train.global_batch_size) or job.wants_largest_batch:
                    return self._resolve(job)[0]
                return updated(
                    self._resolve(updated(job, WITHOUT_BATCH))[0], {_GLOBAL_BATCH: total}
                )
            except Conflict as conflict:
                conflicts.append(conflict)
        raise conflicts[0]

    def build(self, progress: Progress, until: float) -> Space:
        """A large space is cut short at `until`, on the monotonic clock."""
        grows = len(self._grid) == 1 and not self._asked.has_workload
        if len(self._grid) == 1 and not grows:
            self._add_automatic(progress, until)
        else:
            for overrides in self._in_time(self._grid, progress, until):
                self._add(self._with_one_global_batch(overrides))
        pairs = list(zip(self._candidates, self.jobs, strict=True))
        valid = [self._stored(job) for candidate, job in pairs if not candidate.conflict]
        if not valid:
            raise ConfigError(f"No set-up can run. {self._candidates[START].conflict}")
        base, keys = flatten(valid[0]), _varying_keys([each.overrides for each in self._candidates])
        for candidate, job in pairs:
            settings = flatten(self._stored(job))
            candidate.changes = {key: x for key, x in settings.items() if x != base[key]}
            blank = blank_result(job, "", candidate.overrides, "", skip="It is never launched.")
            candidate.settings = {key: setting(blank, key) for key in keys}
        space = Space(valid[0], self._candidates, grows=grows)
        space.unplanned, space.is_model_unknown = self._unplanned, self._is_model_unknown
        space.other_microbatch_sizes = self._with_other_microbatch_sizes()
        space.lists_batch_sizes = not WITHOUT_BATCH.keys().isdisjoint(self._listed_keys)
        return space

    def _with_other_microbatch_sizes(self) -> list[int]:
        """The candidates whose loss needs checking. Built-in models declare theirs instead."""
        asked = self._asked
        if not asked.has_workload or asked.model.is_ours or asked.wants_largest_batch:
            return []
        pairs = enumerate(zip(self._candidates, self.jobs, strict=True))
        sizes = {n: job.microbatch_size for n, (candidate, job) in pairs if not candidate.conflict}
        return [n for n, size in sizes.items() if size != sizes[min(sizes)]]

    def _in_time(self, set_ups: Sequence[Item], progress: Progress, until: float) -> Iterator[Item]:
        for done, set_up in enumerate(progress.counting("Planning", set_ups, "set-ups")):
            if done >= _ALWAYS_PLANNED and time.monotonic() > until:
                self._unplanned = len(set_ups) - done
                return
            yield set_up

    def _add_automatic(self, progress: Progress, until: float) -> None:
        asked, shape, (given,) = self._asked, self.shape, self._grid
        fixed = fixed_keys(asked, self._composer.chosen_keys(given))
        if asked.wants_largest_batch:
            fixed.add("train.microbatches")
        shared = self._with_one_global_batch(given)
        if asked.world_size == "auto":
            shared = [*_without(shared, "world_size"), f"world_size={shape.processes}"]
        start, traits = self._add(shared), self._estimator.traits(shape)
        self._is_model_unknown, traits = traits is None, traits or Traits()
        keys = [key for key in KEYS if key not in fixed]
        chunks_loss = start is not None and self._needs_chunked_loss(start, fixed)
        options = []
        for mesh in progress.counting("Planning", list(meshes(shape, traits, fixed)), "meshes"):
            if job := self._add([*shared, *_words(mesh)], self._composed(shared, mesh, keys)):
                options += [(mesh, x) for x in variants(job, traits, fixed, chunks_loss)[1:]]
        options.sort(key=lambda pair: len(pair[1]))  # those that change the least come first
        for mesh, option in self._in_time(options, progress, until):
            composed = self._composed(shared, mesh | option, keys)
            self._add([*shared, *_words(mesh | option)], composed, keeps_conflict=False)
        if start and traits.mixes_samples and not asked.wants_largest_batch:
            for candidate, job in zip(self._candidates, self.jobs, strict=True):
                if not candidate.conflict and job.microbatch_size != start.microbatch_size:
                    candidate.conflict = _CHANGES_THE_LOSS

    def _needs_chunked_loss(self, start: Job, fixed: Collection[str]) -> bool:
        """It costs time, so it is tried only if it applies and the starting set-up is too large."""
        cannot_vary = "train.loss_chunks" in fixed or self._asked.wants_largest_batch
        if cannot_vary or start.model.has_chunkable_loss is False:
            return False
        if not self._estimator.memory_binds(start):
            return False
        if start.model.has_chunkable_loss:
            return True
        # Only building the model shows whether its loss can be chunked.
        return (
            self._estimator.traits(updated(start, {"train.loss_chunks": LOSS_CHUNKS})) is not None
        )

    def _composed(self, shared: Sequence[str], own: dict[str, str], keys: Sequence[str]) -> Job:
        """Overrides all `keys`: a job with the same override keys as another composes faster."""
        groups = tuple(_words({key: x for key, x in own.items() if key in GROUPS}))
        if groups not in self._by_groups:
            self._by_groups[groups] = flatten(self._compose([*shared, *groups]))
        usual = {key: spell(self._by_groups[groups][key]) for key in keys}
        return self._compose([*shared, *_words(usual | own)])

    def _with_one_global_batch(self, overrides: Sequence[str]) -> list[str]:
        """Pins the global batch. A per-rank batch would give each mesh a different one."""
        asked = self._asked
        is_chosen = asked.train.global_batch_size or asked.wants_largest_batch
        if not asked.has_workload or is_chosen or _BATCH in self._listed_keys:
            return list(overrides)
        own = _without(overrides, _BATCH, _GLOBAL_BATCH)
        if asked.train.batch_size and len(own) == len(overrides):  # a YAML file sets it
            own.append(f"{_BATCH}=null")
        return [*own, f"{_GLOBAL_BATCH}={self.shape.global_batch_size}"]

    @cached_property
    def _listed_keys(self) -> list[str]:
        return _varying_keys([dict(map(parse_override, each)) for each in self._grid])

    def _add(
        self, overrides: Sequence[str], composed: Job | None = None, keeps_conflict: bool = True
    ) -> Job | None:
        """Adds a set-up, unless it is a duplicate. Returns its job, or None if it cannot run."""
        job = composed = composed or self._compose(overrides)
        candidate = Candidate(dict(map(parse_override, overrides)), "")
        check_backend(composed)
        try:
            ask = self._estimator.ask_about_model
            job, candidate.warnings = resolved(composed, self._resolve, candidate.overrides, ask)
            _require_meaningful_time(job)
        except Conflict as conflict:
            candidate.conflict = str(conflict)
        key = repr(overrides) if candidate.conflict else identity(as_asked(job, composed))
        if key not in self._identities and (keeps_conflict or not candidate.conflict):
            self._identities.add(key)
            self._secrets.of_job(job)  # registers the job's secrets, so the command hides them
            candidate.command = command_line(
                self._composer.flags, overrides, self._secrets, self._composer.command
            )
            candidate.wants_largest_batch = composed.wants_largest_batch
            self._candidates.append(candidate)
            self.jobs.append(job)
        return None if candidate.conflict else job

    def _stored(self, job: Job) -> Job:
        return updated(job, self._secrets.of_job(job).stored_settings)


def _require_meaningful_time(job: Job) -> None:
    if job.task not in ("train", "script"):
        raise Conflict(f"task={job.task} has no training step to tune: sweep it with -m.")
    if job.parallelism.skips_collectives:
        raise Conflict("parallelism.comms=false does not train, so it cannot be the best set-up.")
    if job.emulates_float8:
        raise Conflict("float8 is emulated on CPU, where its time means nothing: use bf16.")


def _varying_keys(overrides: Sequence[dict[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for each in overrides for key in each)
    varying = (key for key in keys if len({each.get(key) for each in overrides}) > 1)
    return sorted(varying, key=lambda key: key != "parallelism")


def _without(overrides: Sequence[str], *keys: str) -> list[str]:
    return [each for each in overrides if parse_override(each)[0] not in keys]


def _words(overrides: dict[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in overrides.items()]
