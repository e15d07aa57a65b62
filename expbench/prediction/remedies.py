"""Searching for the cheapest changes that would make a job fit in memory.

Options are turned on in full, the cheapest first, until the job fits. Then each is turned down as
far as the job still fits. Other fixes come from doing the same without an option of an earlier one.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from expbench.config.errors import ConfigError
from expbench.config.hardware import Profile
from expbench.config.schema import Job
from expbench.prediction.memory_limit import MemoryLimit
from expbench.prediction.memory_options import (
    MICROBATCHES,
    OFFLOAD,
    RANKS,
    SHARDING,
    TP,
    Changed,
    ModelOptions,
)
from expbench.prediction.predictor import Predictor
from expbench.prediction.traits import couples_samples, traits_of
from expbench.results.prediction import Prediction, Remedy, Traits
from expbench.sweep.fixes import MAX_JOBS, NOT_SEARCHED, Fixes, Shortage

Levels = Mapping[str, int]  # of each option that is on, from 1

_MAX_FIXES = 4
_MAX_SEARCHES = 4  # without more ranks
_SLOW = 1.05  # above this time ratio, fewer microbatches are tried with the other options
_ALTERNATIVES_SHARE = 1 / 6  # of the time, after which a job that has a fix gets no more
_EXPENSIVE = 1.5  # above this ratio of GPU hours, a larger global batch is worth a note
_SAME_MEMORY = 1.02
_CHANGE_PENALTY = 1.02  # so that of two fixes that cost about the same, the simpler comes first
_MORE_RANKS_PENALTY = 1.25  # GPUs have to be found, so they must save clearly more GPU hours
_MAX_BYTES_TO_RUN = 2**30  # of activations, for checking the loss on this machine
_OUT_OF_TIME = "The search stopped early, so it may have missed a change: raise predict.fixes_s."


class _Trial(NamedTuple):
    levels: Levels
    changed: Changed
    prediction: Prediction
    needed_bytes: int


def add_fixes(predictor: Predictor, jobs: Sequence[tuple[Prediction, Shortage]]) -> None:
    """Fills in the predictions of jobs that do not fit, starting with those that nearly do."""
    started = time.monotonic()
    order = sorted(jobs, key=lambda x: (x[0].needed_bytes or 0) / (x[0].capacity_bytes or 1))
    for number, (prediction, shortage) in enumerate(order):
        if not (seconds := shortage.job.predict.fixes_s):
            continue
        left_s = started + seconds - time.monotonic()
        if number < MAX_JOBS and left_s > 0:
            prediction.fixes, prediction.fix_notes = find_fixes(predictor, shortage, left_s)
        else:
            prediction.fix_notes = [NOT_SEARCHED]


def find_fixes(predictor: Predictor, shortage: Shortage, seconds: float) -> Fixes:
    """The fixes, cheapest first. If none fits, the one that comes nearest."""
    started = time.monotonic()
    base = _predict(predictor, shortage.job, shortage.profile)
    if base.error:
        return [], [f"No changes were predicted. {base.error}"]
    limit = MemoryLimit.of(shortage, base)
    if not limit.is_explained:
        return [], limit.notes
    if limit.needed(base) <= limit.safe_bytes:
        return [], ["No changes were predicted, since the step itself is predicted to fit."]
    traits, notes = _traits(shortage, base)
    search = _Search(predictor, ModelOptions(shortage, traits), limit, base)
    trials = search.run(started + seconds * _ALTERNATIVES_SHARE, started + seconds)
    fixes = [search.remedy(trial) for trial in trials]
    notes = [*limit.notes, *notes, *_cautions(shortage, trials)]
    is_poor = not fixes or not fixes[0].fits or fixes[0].cost_ratio > _EXPENSIVE
    if is_poor and not shortage.batch_may_grow:
        options = ModelOptions(replace(shortage, batch_may_grow=True), traits)
        if larger := _Search(predictor, options, limit, base).on_fewest_ranks(started + seconds):
            notes.append(f"If the global batch may change, this fits: {' '.join(larger)}")
    if search.is_cut_short:
        notes.append(_OUT_OF_TIME)
    elif not fixes:
        notes.append("No change that keeps the training the same would save memory.")
    return fixes, notes


class _Search:
    def __init__(
        self, predictor: Predictor, options: ModelOptions, limit: MemoryLimit, base: Prediction
    ) -> None:
        self._predictor, self._options, self._limit = predictor, options, limit
        self._shortage = options.shortage
        self._levels = {name: levels for name, levels in options.options() if levels}
        self._start = _Trial({}, Changed(self._shortage.job, []), base, limit.needed(base))
        self._predictions: dict[tuple[str, ...], Prediction] = {(): base}
        self._deadline, self.is_cut_short = math.inf, False

    def run(self, alternatives_until: float, deadline: float) -> list[_Trial]:
        self._deadline = deadline
        found = self._on_the_same_ranks(alternatives_until)
        if found and time.monotonic() > alternatives_until:
            return self._ranked(found)
        strongest = self._turned_up({})
        tried = [strongest]
        if not found and (offloaded := self._try({**strongest.levels, OFFLOAD: 1})):
            tried.append(offloaded)
        for larger in self._on_more_ranks(strongest):
            tried.append(larger)
            if self._fits(larger):
                break
        fitting = filter(self._fits, reversed(tried[1:]))
        found += [self._turned_down(trial, self._limit.safe_bytes) for trial in fitting]
        if found:
            return self._ranked(found)
        least = min(each.needed_bytes for each in tried) * _SAME_MEMORY
        nearest = self._turned_down(next(x for x in tried if x.needed_bytes <= least), least)
        return [nearest] if nearest.levels else []

    def on_fewest_ranks(self, deadline: float) -> list[str]:
        """The overrides for more data-parallel ranks, if it takes those and they are enough."""
        self._deadline = deadline
        if not self._fits(strongest := self._turned_up({TP: 0})):
            for trial in filter(self._fits, self._on_more_ranks(strongest)):
                return self._turned_down(trial, self._limit.safe_bytes).changed.overrides
        return []

    def _on_the_same_ranks(self, until: float) -> list[_Trial]:
        found: list[_Trial] = []
        queue: list[Levels] = [{}]  # each search's highest level for some options
        for _ in range(_MAX_SEARCHES):
            if not queue or (found and time.monotonic() > until):
                break
            highest = queue.pop(0)
            if not self._fits(trial := self._turned_up(highest)):
                continue
            found.append(trial := self._turned_down(trial, self._limit.safe_bytes))
            highest = {**highest, TP: trial.levels.get(TP, 0)}  # it is slow to record
            queue += [{**highest, name: 0} for name in reversed(list(trial.levels))]
            if trial.levels.get(MICROBATCHES, 0) > 1 and self.remedy(trial).time_ratio > _SLOW:
                queue.insert(0, {**highest, MICROBATCHES: trial.levels[MICROBATCHES] - 1})
        return found

    def remedy(self, trial: _Trial) -> Remedy:
        base, prediction = self._start.prediction, trial.prediction
        assert base.speed and prediction.speed and prediction.peak_bytes
        return Remedy(
            overrides=trial.changed.overrides,
            edits=trial.changed.edits,
            fits=self._fits(trial),
            peak_bytes=prediction.peak_bytes,
            needed_bytes=trial.needed_bytes,
            capacity_bytes=self._limit.capacity_bytes,
            time_ratio=base.speed / prediction.speed,
            rank_ratio=trial.changed.job.processes / self._shortage.job.processes,
        )

    def _turned_up(self, highest: Levels) -> _Trial:
        """An option that saves nothing stays on, since it may once another has moved the peak."""
        trial, names = self._start, [x for x in self._levels if x not in (RANKS, OFFLOAD)]
        for name in names * 2:  # one that cost memory at first gets a second try
            if self._fits(trial):
                break
            if name in trial.levels:
                continue
            for level in range(highest.get(name, len(self._levels[name])), 0, -1):
                tried = self._try({**trial.levels, name: level})
                if tried and tried.needed_bytes <= trial.needed_bytes * _SAME_MEMORY:
                    trial = tried
                    break
        return trial

    def _turned_down(self, trial: _Trial, most_bytes: float) -> _Trial:
        """Bisects each option's level, starting with the most expensive option."""
        for name in reversed(self._levels):
            low, level = 0, 0
            while name != RANKS and low < trial.levels.get(name, 0):
                tried = self._try({**trial.levels, name: level})
                if tried and tried.needed_bytes <= most_bytes:
                    trial = tried
                else:
                    low = level + 1
                level = (low + trial.levels.get(name, 0)) // 2
        return trial

    def _on_more_ranks(self, trial: _Trial) -> Iterator[_Trial]:
        sharded = {SHARDING: len(self._levels[SHARDING])} if SHARDING in self._levels else {}
        for level in range(1, len(self._levels.get(RANKS, ())) + 1):
            if tried := self._try({**trial.levels, **sharded, RANKS: level}):
                yield tried

    def _ranked(self, trials: Sequence[_Trial]) -> list[_Trial]:
        """By GPU hours. A fix that has every option of a cheaper one is left out."""

        def order(trial: _Trial) -> tuple[bool, float]:
            cost = self.remedy(trial).cost_ratio * _CHANGE_PENALTY ** len(trial.levels)
            penalty = _MORE_RANKS_PENALTY if RANKS in trial.levels else 1
            return _needs_other_machines(self._shortage, trial), cost * penalty

        kept: list[_Trial] = []
        for trial in sorted(trials, key=order):
            if not any(_includes(trial.levels, each.levels) for each in kept):
                kept.append(trial)
        return kept[:_MAX_FIXES]

    def _fits(self, trial: _Trial) -> bool:
        return trial.needed_bytes <= self._limit.safe_bytes

    def _try(self, levels: Levels) -> _Trial | None:
        """None if the job could not run or be predicted, or if the time is up."""
        levels = {name: levels[name] for name in self._levels if levels.get(name)}
        chosen = [self._levels[name][level - 1] for name, level in levels.items()]
        profile = self._shortage.profile
        try:
            changed = self._options.changed({key: x[key] for x in chosen for key in x})
            if (key := (*changed.overrides, *changed.edits)) not in self._predictions:
                if time.monotonic() > self._deadline:
                    self.is_cut_short = True
                    return None
                self._predictions[key] = _predict(self._predictor, changed.job, profile)
        except ConfigError:
            return None
        if (prediction := self._predictions[key]).status != "ok":
            return None
        return _Trial(levels, changed, prediction, self._limit.needed(prediction))


def _predict(predictor: Predictor, job: Job, profile: Profile) -> Prediction:
    """With no memory to spare, the allocator caches nothing, and `needed_bytes` is the least."""
    blank = Prediction(overrides={}, status="ok", hardware=profile.name)
    return predictor.predict(job, replace(profile, memory_gib=0), blank)


def _includes(levels: Levels, other: Levels) -> bool:
    return other.keys() <= levels.keys() and levels.get(RANKS, 0) >= other.get(RANKS, 0)


def _needs_other_machines(shortage: Shortage, trial: _Trial) -> bool:
    available = shortage.available_ranks
    return available is not None and trial.changed.job.processes > available


def _traits(shortage: Shortage, base: Prediction) -> tuple[Traits, list[str]]:
    """With a note, if microbatches would or might change the training."""
    job = shortage.job
    traits = traits_of(job)
    if job.microbatch_size == 1 or traits.has_own_step:
        return traits, []
    couples: bool | None = traits.mixes_samples
    if not (couples or job.model.is_ours or job.model.library):  # those declare it
        activations = (base.peak_by_category or {}).get("activations", 0)
        is_small = activations * min(1, 4 / job.microbatch_size) < _MAX_BYTES_TO_RUN
        try:
            couples = couples_samples(job) if is_small else None
        except Exception:  # a user's model may do anything
            couples = None
    if couples is None:
        return traits, [
            "Smaller microbatches train the same unless the loss compares samples, as a "
            "contrastive one does. That could not be checked for this model."
        ]
    if couples:
        return replace(traits, mixes_samples=True), [
            "Smaller microbatches are left out: the model's BatchNorm or loss compares samples, so "
            "they would change the training."
        ]
    return traits, []


def _cautions(shortage: Shortage, trials: Sequence[_Trial]) -> Iterator[str]:
    if any(_needs_other_machines(shortage, trial) for trial in trials):
        yield "More ranks need more machines, so that each has as much memory as now."
    if any(OFFLOAD in trial.levels for trial in trials):
        yield "parallelism.offload needs host memory for the weights, gradients and optimizer."
    if trials and shortage.profile.is_cpu and not shortage.profile.is_calibrated:
        yield "The times are for a typical CPU, and only show which changes cost more than others."
