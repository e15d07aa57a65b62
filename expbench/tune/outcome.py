"""What a folder of `expbench tune` says, whether or not its search has finished."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from expbench.compare.estimator import Ratio
from expbench.compare.work import Unit, common_unit, rate, time_ratio
from expbench.results.directory import RunDirectory
from expbench.results.schema import Result
from expbench.tune.files import NOT_COMPARABLE, START, Space, TuningState

LEAST_RATIO = 1.02  # a change that gains less adds nothing


@dataclass
class Standing:
    result: Result
    gain: float | None  # its speed over the start's, from the same stage of the search
    is_fresh: bool = False


@dataclass
class Tuning:
    space: Space
    state: TuningState
    results: Mapping[str, Result]  # by folder

    @classmethod
    def read(cls, folder: Path) -> "Tuning":
        state = TuningState.read(folder)
        directories = {each.folder: RunDirectory(folder / each.folder) for each in state.trials}
        results = {n: x.read_result() for n, x in directories.items() if x.result_file.exists()}
        return cls(Space.read(folder), state, results)

    @property
    def measured(self) -> dict[int, Result]:
        """The search's own launches, by candidate."""
        found = {x.candidate: self._timed(x.folder) for x in self.state.trials if not x.is_fresh}
        return {index: result for index, result in found.items() if result}

    @property
    def winner(self) -> int | None:
        chosen = (x.candidate for x in self.state.trials if x.folder == self.state.best)
        return next(chosen, next(iter(self.state.ranking), None))

    @property
    def runners_up(self) -> list[int]:
        """The other set-ups that fit, by measured speed (the search's ranking is smoothed)."""
        others, measured = [n for n in self.state.ranking if n != self.winner], self.measured
        return sorted(others, key=lambda n: -self.rate(measured[n]) if n in measured else 0)

    @property
    def fresh(self) -> Result | None:
        """The winner's launches since it was chosen."""
        return self._timed(self.state.best)

    @property
    def best(self) -> Result | None:
        return self.fresh or (None if self.winner is None else self.measured.get(self.winner))

    @property
    def gain(self) -> Ratio | None:
        """The winner's speed over that of the starting set-up, in fresh launches of both."""
        best, start = self.fresh, self._timed(self.state.start)
        return time_ratio(best, start) if best and start and self.winner != START else None

    @cached_property
    def standings(self) -> dict[int, Standing]:
        """Each comparable set-up that was timed, with the figures that the answer quotes."""
        excluded, winner, gain = self.state.excluded, self.winner, self.gain
        timed = {n: x for n, x in self.measured.items() if excluded.get(n) not in NOT_COMPARABLE}
        start = self.rate(timed[START]) if START in timed else None
        found = {n: Standing(x, start and self.rate(x) / start) for n, x in timed.items()}
        if gain and (fresh_start := self._timed(self.state.start)):
            found[START] = Standing(fresh_start, 1.0, is_fresh=True)
        if winner is not None and self.fresh:
            searched = found[winner].gain if winner in found else None
            found[winner] = Standing(self.fresh, gain.value if gain else searched, is_fresh=True)
        return found

    @property
    def untried(self) -> list[int]:
        """The set-ups that were neither timed nor ruled out."""
        known = self.measured.keys() | self.state.excluded.keys()
        return [n for n, x in enumerate(self.space.candidates) if n not in known and not x.conflict]

    @property
    def lower_precision(self) -> tuple[Result, Result, Ratio] | None:
        """The job in bf16, the winner's beside it, and the gain. None unless there is a gain."""
        lower, usual = map(self._timed, self.state.lower_precision or ("", ""))
        gain = time_ratio(lower, usual) if lower and usual and not lower.error else None
        return (
            (lower, usual, gain) if lower and usual and gain and gain.value > LEAST_RATIO else None
        )

    @cached_property
    def unit(self) -> Unit:
        """The unit of work in which the set-ups were compared."""
        excluded = self.state.excluded
        compared = [x for n, x in self.measured.items() if excluded.get(n) not in NOT_COMPARABLE]
        return common_unit([*compared, *filter(None, [self.fresh])]) or "step"

    def rate(self, result: Result) -> float:
        return rate(result, self.unit)

    def _timed(self, folder: str | None) -> Result | None:
        result = self.results.get(folder or "")
        return result if result and result.launches else None
