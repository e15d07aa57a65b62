"""The launch policy of `expbench tune`: try set-ups, race the leaders, and confirm the winner.

Its whole state is stored in the folder, so it can resume after any launch.
"""

import math
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, Protocol, TypeVar

from expbench.compare.estimator import Ratio
from expbench.config.keys import updated
from expbench.config.script_keys import CHANGE_OF
from expbench.results.schema import Error, Result, Status
from expbench.sweep.history import JobHistory
from expbench.sweep.kind import Kind
from expbench.sweep.plan import planned_jobs
from expbench.sweep.policy import Policy
from expbench.sweep.progress import Progress
from expbench.sweep.publish import close_open
from expbench.system.git import current_commit
from expbench.tune.budget import Budget
from expbench.tune.comparable import is_loss_unchecked
from expbench.tune.files import START, Exclusion, Space, Trial, TuningState
from expbench.tune.launch_costs import LaunchCosts
from expbench.tune.lower_precision import why_no_lower_precision
from expbench.tune.outcome import Tuning
from expbench.tune.report import best_so_far
from expbench.tune.sharing import share_probes, skipped_profiles
from expbench.tune.trials import measuring, plan_trial, save_trials
from expbench.tune.variants import LOWER_PRECISION
from expbench.tune.verification import verification_s, why_not_verified

Rounds = Iterator[list[JobHistory]]

# The shares of the budget for confirming the winner, verifying it, and timing it in bf16.
_CONFIRMING, _VERIFYING, _LOWERING = 0.3, 0.25, 0.2
_OVERRUN = 0.03  # the share by which the last confirmation may exceed the budget
_FRESH_LAUNCHES = (2, 3, 8)  # the fewest, the usual number and the most
_FRESH_LAUNCHES_OF_A_SCRIPT = 4  # the most
_MAX_WINNERS = 3  # tried in turn, if confirmation rules them out


class Standings(Protocol):
    """What is known after the trials so far, by candidate."""

    ranking: list[int]
    excluded: dict[int, Exclusion]
    measured: dict[int, Result]
    failed: dict[int, Status]
    has_compared: bool

    def step_s(self, index: int) -> float | None: ...


SearchState = TypeVar("SearchState", bound=Standings)


class Tuner(Policy, Generic[SearchState]):
    """`changes` apply to each job as it is launched, and are not stored."""

    def __init__(self, kind: Kind, progress: Progress, changes: Mapping[str, Any]) -> None:
        self._kind, root = kind, kind.root
        self._root, self._progress, self._changes = root, progress, changes
        self._space, self._state = Space.read(root.path), TuningState.read(root.path)
        self._budget = Budget(self._state.budget_s, time.monotonic() - self._state.spent_s)
        self._jobs = [self._space.job(index) for index in range(len(self._space.candidates))]
        self._planned = {each.blank.name: each.with_secrets() for each in planned_jobs(root)}
        self._results = {folder: each.result() for folder, each in self._planned.items()}
        self._histories: dict[str, JobHistory] = {}
        self._commit, self._deadline = current_commit(), math.inf
        self._rounds = self._tune()
        keys = CHANGE_OF if self._space.grows else self._space.candidates[START].settings
        progress.name_jobs_by([*keys, *LOWER_PRECISION])

    def next_round(self, jobs: Sequence[JobHistory]) -> list[JobHistory]:
        return next(self._rounds, [])

    def is_overdue(self) -> bool:
        return time.monotonic() > self._deadline

    @abstractmethod
    def _new_search(self, trials: Sequence[Trial]) -> SearchState: ...

    @abstractmethod
    def _explore(self) -> Rounds:
        """Launches trials until the search is settled, or only the time to confirm is left."""

    def _tune(self) -> Rounds:
        state = self._state
        for trial in state.trials:  # an interrupted launch does not spoil those before it
            result = self._results[trial.folder]
            if result.status != "ok" and not trial.failure and self._saved_launches(trial):
                self._close(trial)
        self._update()
        for _ in range(_MAX_WINNERS):
            if state.best is None:
                yield from self._explore()
            if state.best is None and self._search.ranking:
                self._plan_confirmation(self._search.ranking[0])
            if state.best is not None:
                yield from self._confirm(self._trial(state.best))
                if self._trial(state.best).candidate in self._search.ranking:
                    break
                state.best = state.start = state.unverified = None
        if state.best is not None:
            yield from self._offer_lower_precision(self._trial(state.best).candidate)
        unused = (x for folder, x in self._planned.items() if folder not in self._histories)
        close_open(unused, "cancelled", Error(None, "The budget was spent before its launch."))
        state.is_finished = True
        self._update()

    def _plan_confirmation(self, winner: int) -> None:
        """The number of fresh launches is fixed before they run, so that their interval holds."""
        space, state = self._space, self._state
        rivals = self._to_confirm(winner)
        state.unverified = self._why_not_verified(winner)
        left_s = self._budget.left_s - self._lower_precision_s(winner)
        left_s -= 0 if state.unverified else self._verification_s(winner)
        round_s = sum(self._launch_s(index, is_fresh=True) for index in rivals)
        fewest, usual, most = _FRESH_LAUNCHES
        if space.grows:  # each change has won its own pairs, and a script is slow to start
            most = _FRESH_LAUNCHES_OF_A_SCRIPT
        fitting = min(max(left_s / round_s, fewest), most) if self._budget.is_limited else usual
        folders = []
        for index in rivals:
            settings = self._fresh_settings(index, space.repeats or int(fitting))
            settings["verify"] |= index == winner and not state.unverified
            folders.append(self._add(index, settings, is_fresh=True).folder)
        state.best, state.start = (*folders, None)[:2]
        self._update()

    def _fresh_settings(self, index: int, repeats: int) -> dict[str, Any]:
        step_s = self._search.step_s(index)
        settings = measuring(self._space, index, self._state.budget_s, step_s, is_fresh=True)
        if self._space.candidates[index].wants_largest_batch:
            found = self._search.measured[index].job.train
            settings["train.batch_size"] = found.batch_size
            settings["train.global_batch_size"] = found.global_batch_size
        return settings | {"repeats": repeats}

    def _confirm(self, best: Trial) -> Rounds:
        state = self._state
        if self._history(best).needs_verification:
            yield from self._verify(best)
        pair = [best, *([self._trial(state.start)] if state.start else [])]
        yield from self._launch_afresh(pair, lambda: best.candidate in self._search.ranking)
        gain = Tuning(self._space, state, self._results).gain
        if gain and self._has_lost(gain) and START in self._search.ranking:
            state.best, state.start = state.start, None
            state.unverified = "it took the lead only in the fresh launches"

    def _has_lost(self, gain: Ratio) -> bool:
        """Whether the fresh launches make the starting set-up the winner after all."""
        return gain.interval is not None and gain.interval[1] < 1

    def _launch_afresh(self, pair: list[Trial], goes_on: Callable[[], bool]) -> Rounds:
        """In whole launches: turns slow a job down that returns its memory after each step."""
        while goes_on() and self._budget.left_s > 0:
            left = [x for x in pair if not x.failure and self._saved_launches(x) < self._repeats(x)]
            if not left:
                break
            within_s = self._budget.left_s + _OVERRUN * self._budget.total_s
            yield from self._launch(left, within_s)
            pair = pair[::-1]
        for trial in pair:
            self._close(trial)
        self._update()

    def _offer_lower_precision(self, winner: int) -> Rounds:
        """Times the winner in bf16 beside itself. That is offered apart, and is never the best."""
        state = self._state
        if "train.precision" in self._space.fixed:
            return
        state.no_lower_precision = self._why_no_lower_precision(winner)
        if state.no_lower_precision:
            return
        state.no_lower_precision = "the budget left no time to measure it"
        for index in self._lower_precision_options(winner):
            if not state.lower_precision:
                if self._lower_precision_round_s(index) > self._budget.left_s:
                    continue
                # A script is then seeded on both sides, so that their losses can be compared.
                checked = {"verify": not self._jobs[winner].has_workload}
                trials = [
                    self._add(
                        n, self._fresh_settings(n, _FRESH_LAUNCHES[1]) | checked, True, is_lower
                    )
                    for n, is_lower in ((index, True), (winner, False))
                ]
                state.lower_precision = [each.folder for each in trials]
            lower, usual = map(self._trial, state.lower_precision)
            yield from self._launch_afresh([lower, usual], self._may_lower_precision_gain)
            if Tuning(self._space, state, self._results).lower_precision:
                state.no_lower_precision = None
                return
            reason = (lower.error or "").partition("\n")[0].rstrip(".")
            if lower.failure or self._saved_launches(lower):
                state.no_lower_precision = f"in bf16, {reason or 'it is no faster'}"
            state.lower_precision = []

    def _may_lower_precision_gain(self) -> bool:
        lower = self._trial(self._state.lower_precision[0])
        is_ahead = Tuning(self._space, self._state, self._results).lower_precision is not None
        return not lower.failure and (is_ahead or not self._saved_launches(lower))

    def _lower_precision_options(self, winner: int) -> Iterator[int]:
        yield winner

    def _why_no_lower_precision(self, winner: int) -> str | None:
        return why_no_lower_precision(self._search.measured[winner], self._root.path)

    def _lower_precision_s(self, winner: int) -> float:
        """The time to keep for it."""
        if "train.precision" in self._space.fixed or self._why_no_lower_precision(winner):
            return 0.0
        wanted_s = self._lower_precision_round_s(winner) + 2 * self._launch_s(winner, is_fresh=True)
        return min(wanted_s, _LOWERING * self._budget.total_s)

    def _lower_precision_round_s(self, index: int) -> float:
        """In another precision, compiling starts from cold again."""
        job = self._jobs[index]
        cold_s = self._costs.first_s(job) - self._costs.again_s(index, job)
        return 2 * self._launch_s(index, is_fresh=True) + (cold_s if job.compiler.backend else 0)

    def _verify(self, best: Trial) -> Rounds:
        """If verification cannot finish, the set-up stays the winner, unverified."""
        reserved_s = (
            self._launch_s(best.candidate, is_fresh=True) if self._space.verify is None else 0
        )
        self.only_verifies = True
        yield from self._launch([best], self._budget.left_s - reserved_s)
        self.only_verifies = False
        result = self._results[best.folder]
        if result.error and result.status != "mismatch":
            reason = result.error.message.partition("\n")[0].rstrip(".")
            self._state.unverified = f"its verification ended as {result.status}: {reason}"
            best.failure = best.error = None
            planned, off = self._planned[best.folder], {"verify": False}
            planned.job, planned.blank = updated(planned.job, off), planned.blank.with_config(off)
            planned.directory.reset(planned.stored_job, planned.blank)
            self._results[best.folder] = planned.blank
            save_trials(self._kind, self._state, self._planned)
            self._update()

    def _launch(self, trials: Sequence[Trial], within_s: float, in_turns: bool = False) -> Rounds:
        self._deadline, self.takes_turns = time.monotonic() + within_s, in_turns
        histories = list(map(self._history, trials))
        yield histories
        for trial, history in zip(trials, histories, strict=True):
            result = self._results[trial.folder] = history.result
            trial.seconds.append(history.seconds)
            if result.status == "cancelled" and history.launches:
                self._close(trial)
            elif result.error and not (trial.is_fresh and result.status == "cancelled"):
                trial.failure, trial.error = result.status, result.error.message
        self._update()
        self._after_round()
        self._progress.standing(self._state.standing)

    def _after_round(self) -> None:
        """Called when a round's results are in, before the standing is shown."""

    def _update(self) -> None:
        state = self._state
        self._search = self._new_search([x for x in state.trials if not x.is_lower_precision])
        self._costs = LaunchCosts(state.trials, self._results)
        state.ranking, state.excluded = self._search.ranking, self._search.excluded
        state.spent_s = self._budget.spent_s
        state.standing = best_so_far(Tuning(self._space, state, self._results))
        state.write(self._root.path)

    def _add(
        self,
        index: int,
        settings: Mapping[str, Any],
        is_fresh: bool = False,
        is_lower: bool = False,
    ) -> Trial:
        trial = Trial(str(len(self._planned)), index, is_fresh, is_lower_precision=is_lower)
        if self._space.grows:
            self._space.write(self._root.path)
        planned = self._planned[trial.folder] = plan_trial(self._root, self._space, trial, settings)
        self._results[trial.folder] = planned.blank
        self._state.trials.append(trial)
        save_trials(self._kind, self._state, self._planned)
        return trial

    def _history(self, trial: Trial) -> JobHistory:
        """Opens the trial's job, with the launches that it has."""
        if not ((history := self._histories.get(trial.folder)) and history.is_open):
            is_extended = self._saved_launches(trial) or self._results[trial.folder].verification
            planned = replace(self._planned[trial.folder], is_extended=bool(is_extended))
            planned.reopen()
            planned.job = updated(planned.job, self._changes)
            if not planned.job.has_workload:
                share_probes(self._space, self._state.trials, trial, self._root.path)
            history = self._histories[trial.folder] = JobHistory(planned, self._commit, True)
            history.skipped_profiles = skipped_profiles(self._space, self._state, trial)
            history.checks_loss = is_loss_unchecked(
                self._space, self._results.values(), planned.job
            )
        return history

    def _close(self, trial: Trial) -> None:
        """Ends a job early, keeping the launches that it has."""
        if not trial.failure and self._results[trial.folder].status != "ok":
            history = self._history(trial)
            stopped = Error(None, "The budget was spent before its first launch.")
            history.publish(*(("ok", None) if history.launches else ("cancelled", stopped)))
            self._results[trial.folder] = history.result

    def _search_time_left_s(self) -> float:
        """The budget that is left, minus the time reserved to confirm the current leader."""
        if not (self._budget.is_limited and self._search.ranking):
            return self._budget.left_s
        best, total_s = self._search.ranking[0], self._budget.total_s
        round_s = sum(self._launch_s(index, is_fresh=True) for index in self._to_confirm(best))
        fewest, usual, _ = _FRESH_LAUNCHES
        fresh_s = max(fewest * round_s, min(usual * round_s, _CONFIRMING * total_s))
        fresh_s = self._space.repeats * round_s if self._space.repeats else fresh_s
        verifying_s = 0 if self._why_not_verified(best) else self._verification_s(best)
        # Keep time to try another set-up, even if the starting one is slow to confirm.
        most_s = 2 * _CONFIRMING * total_s if self._search.has_compared else self._budget.left_s / 2
        return self._budget.left_s - min(
            fresh_s + verifying_s + self._lower_precision_s(best), most_s
        )

    def _launch_s(self, index: int, is_fresh: bool = False) -> float:
        step_s, job, costs = self._search.step_s(index), self._jobs[index], self._costs
        job = updated(job, measuring(self._space, index, self._state.budget_s, step_s, is_fresh))
        stepping_s = (job.train.warmup + (job.train.steps or 0)) * (step_s or 0)
        stepping_s += 0 if job.train.steps else job.train.duration_s
        is_known = index in self._search.measured
        return stepping_s + (costs.again_s(index, job) if is_known else costs.first_s(job))

    def _verification_s(self, index: int) -> float:
        if not self._jobs[index].has_workload:  # its trial has been checked already
            return 0.0
        start_up_s = self._costs.again_s(index, self._jobs[index])
        return 2 * start_up_s + verification_s(self._search.measured[index])

    def _why_not_verified(self, index: int) -> str | None:
        is_too_long = self._verification_s(index) > _VERIFYING * self._budget.total_s
        return why_not_verified(self._space, self._search.measured[index], is_too_long)

    def _to_confirm(self, winner: int) -> list[int]:
        has_start = START in self._search.measured and START not in self._search.failed
        return [winner, START] if has_start and winner != START else [winner]

    def _trial(self, folder: str) -> Trial:
        return next(each for each in self._state.trials if each.folder == folder)

    def _trial_of(self, index: int) -> Trial:
        return next(x for x in self._state.trials if x.candidate == index and not x.is_fresh)

    def _saved_launches(self, trial: Trial) -> int:
        planned = self._planned[trial.folder]
        return planned.directory.launches_saved(planned.job.processes)

    def _repeats(self, trial: Trial) -> int:
        return int(self._planned[trial.folder].job.repeats)
