"""Searching among the options that save memory, with few predictions.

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
from expbench.prediction.fixes.limit import MemoryLimit
from expbench.prediction.fixes.options import (
    CHECKPOINTING,
    LOSS,
    MICROBATCHES,
    OFFLOAD,
    RANKS,
    SHARDING,
    TP,
    Changed,
    ModelOptions,
)
from expbench.prediction.fixes.script_options import ScriptOptions
from expbench.prediction.predictor import Predictor
from expbench.results.prediction import Prediction, Remedy
from expbench.sweep.fixes import Shortage

Levels = Mapping[str, int]  # of each option that is on, from 1
Options = ModelOptions | ScriptOptions

_MAX_FIXES = 4
_MAX_SEARCHES = 4  # without more ranks
_SLOW = 1.05  # above this time ratio, fewer microbatches are tried with the other options
_VERY_SLOW = 1.15  # above this, the search goes on for a better fix, although it has taken long
_SAME_MEMORY = 1.02
_CHANGE_PENALTY = 1.02  # so that of two fixes that cost about the same, the simpler comes first
_MORE_RANKS_PENALTY = 1.25  # GPUs have to be found, so they must save clearly more GPU hours


class Trial(NamedTuple):
    levels: Levels
    changed: Changed
    prediction: Prediction
    needed_bytes: int


class Search:
    def __init__(
        self, predictor: Predictor, options: Options, limit: MemoryLimit, base: Prediction
    ) -> None:
        self._predictor, self._options, self._limit = predictor, options, limit
        self._shortage = options.shortage
        self._levels = {name: levels for name, levels in options.options() if levels}
        self._start = Trial({}, Changed(self._shortage.job, []), base, limit.needed(base))
        self._predictions: dict[tuple[str, ...], Prediction] = {(): base}
        self._deadline, self.is_cut_short = math.inf, False

    def run(self, alternatives_until: float, deadline: float) -> list[Trial]:
        """The cheapest first. If none fits, the nearest."""
        self._deadline = deadline
        if self._fits(self._start):  # it only needs the allocator's overrides
            return [self._start]
        found = self._on_the_same_ranks(alternatives_until)
        is_slow = not self._shortage.job.has_workload  # other ranks take another run of a script
        if found and (is_slow or time.monotonic() > alternatives_until):
            return self._ranked(found)
        strongest = self._turned_up({})
        tried = [strongest]
        may_offload = not found and OFFLOAD in self._levels
        if may_offload and (offloaded := self._try({**strongest.levels, OFFLOAD: 1})):
            tried.append(offloaded)
        for larger in self._on_more_ranks(strongest):
            tried.append(larger)
            if self._fits(larger):
                break
        fitting = filter(self._fits, reversed(tried[1:]))
        found += [self._turned_down(trial, self._limit.safe_bytes) for trial in fitting]
        if found:
            return [*self._ranked(found), *self._narrow_fit(strongest)]
        if self.is_cut_short:
            return []
        least = min(each.needed_bytes for each in tried) * _SAME_MEMORY
        nearest = self._turned_down(next(x for x in tried if x.needed_bytes <= least), least)
        return [nearest] if nearest.levels else []

    def on_fewest_ranks(self, deadline: float) -> list[str]:
        """The overrides for more data-parallel ranks, if it takes those and they are enough."""
        self._deadline = deadline
        if not self._fits(strongest := self._turned_up({TP: 0})):
            for trial in filter(self._fits, self._on_more_ranks(strongest)):
                changed = self._turned_down(trial, self._limit.safe_bytes).changed
                return [*changed.overrides, *(f"(and {edit})" for edit in changed.edits)]
        return []

    def _on_the_same_ranks(self, until: float) -> list[Trial]:
        found: list[Trial] = []
        queue: list[Levels] = [{}]  # each search's highest level for some options
        for _ in range(_MAX_SEARCHES):
            has_good_fix = any(self.remedy(each).time_ratio < _VERY_SLOW for each in found)
            if not queue or (has_good_fix and time.monotonic() > until):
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

    def remedy(self, trial: Trial) -> Remedy:
        base, prediction = self._start.prediction, trial.prediction
        assert base.step_ms and prediction.step_ms and prediction.peak_bytes
        rank_ratio = trial.changed.job.processes / self._shortage.job.processes
        time_ratio = prediction.step_ms / base.step_ms / rank_ratio  # if a script has no samples
        if base.speed and prediction.speed:
            time_ratio = base.speed / prediction.speed
        return Remedy(
            overrides=[*trial.changed.overrides, *self._shortage.allocator_overrides],
            edits=trial.changed.edits,
            fits=self._fits(trial),
            peak_bytes=prediction.peak_bytes,
            needed_bytes=trial.needed_bytes,
            capacity_bytes=self._limit.capacity_bytes,
            time_ratio=time_ratio,
            rank_ratio=rank_ratio,
        )

    def _turned_up(self, highest: Levels) -> Trial:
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

    def _turned_down(self, trial: Trial, most_bytes: float) -> Trial:
        """Bisects each option's level, starting with the most expensive option."""
        # A chunked loss is slow to record, so it goes before several levels are tried beside it.
        first = [LOSS] if CHECKPOINTING in trial.levels else []
        for name in (*first, *reversed(self._levels)):
            low, level = 0, 0
            while name != RANKS and low < trial.levels.get(name, 0):
                tried = self._try({**trial.levels, name: level})
                if tried and tried.needed_bytes <= most_bytes:
                    trial = tried
                else:
                    low = level + 1
                level = (low + trial.levels.get(name, 0)) // 2
        return trial

    def _on_more_ranks(self, trial: Trial) -> Iterator[Trial]:
        sharded = {SHARDING: len(self._levels[SHARDING])} if SHARDING in self._levels else {}
        for level in range(1, len(self._levels.get(RANKS, ())) + 1):
            if tried := self._try({**trial.levels, **sharded, RANKS: level}):
                yield tried

    def _narrow_fit(self, trial: Trial) -> Iterator[Trial]:
        """It would fit but for the margin, and is worth a try before more ranks are."""
        if self._limit.safe_bytes < trial.needed_bytes <= self._limit.capacity_bytes:
            most_bytes = min(trial.needed_bytes * _SAME_MEMORY, self._limit.capacity_bytes)
            if (narrow := self._turned_down(trial, most_bytes)).levels:
                yield narrow

    def _ranked(self, trials: Sequence[Trial]) -> list[Trial]:
        """By GPU hours. A fix that has every option of a cheaper one is left out."""

        def order(trial: Trial) -> tuple[bool, float]:
            cost = self.remedy(trial).cost_ratio * _CHANGE_PENALTY ** len(trial.levels)
            penalty = _MORE_RANKS_PENALTY if RANKS in trial.levels else 1
            return needs_other_machines(self._shortage, trial), cost * penalty

        kept: list[Trial] = []
        for trial in sorted(trials, key=order):
            if not any(_includes(trial.levels, each.levels) for each in kept):
                kept.append(trial)
        return kept[:_MAX_FIXES]

    def _fits(self, trial: Trial) -> bool:
        return trial.needed_bytes <= self._limit.safe_bytes

    def _try(self, levels: Levels) -> Trial | None:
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
                self._predictions[key] = predict_least(self._predictor, changed.job, profile)
        except ConfigError:
            return None
        if (prediction := self._predictions[key]).status != "ok":
            return None
        return Trial(levels, changed, prediction, self._limit.needed(prediction))


def predict_least(predictor: Predictor, job: Job, profile: Profile) -> Prediction:
    """Its `needed_bytes` is the least, since an allocator with no room to spare caches nothing."""
    blank = Prediction(overrides={}, status="ok", hardware=profile.name)
    full = replace(profile, context_gib=profile.context_gib + profile.memory_gib)
    prediction = predictor.predict(job, full, blank)
    if prediction.needed_bytes:
        prediction.needed_bytes -= round(profile.memory_gib * 2**30)
    return prediction


def _includes(levels: Levels, other: Levels) -> bool:
    return other.keys() <= levels.keys() and levels.get(RANKS, 0) >= other.get(RANKS, 0)


def needs_other_machines(shortage: Shortage, trial: Trial) -> bool:
    available = shortage.available_ranks or math.inf
    return RANKS in trial.levels and trial.changed.job.processes > available
