"""How one set of launches compares with another: Welch's interval, on the logarithms."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from statistics import fmean, median, variance
from typing import Literal

from expbench.analysis.statistics import t_between
from expbench.results.schema import Result

Verdict = Literal["faster", "slower", "same", "inconclusive"]
MAX_LAUNCHES = 1000
_FEWEST_LAUNCHES = 3


def launch_times(result: Result) -> list[float]:
    return [median(launch.step_ms) for launch in result.launches]


class Ratio:
    """Of B to A. The intervals of `comparisons` such ratios hold together, 95 times in 100."""

    def __init__(self, a: Sequence[float], b: Sequence[float], comparisons: int = 1) -> None:
        self._logs = [list(map(math.log, side)) for side in (a, b)]
        self._confidence = 1 - 0.05 / comparisons  # Bonferroni
        self.value = math.exp(fmean(self._logs[1]) - fmean(self._logs[0]))
        self.interval: tuple[float, float] | None = None
        if min(len(a), len(b)) > 1:
            self._variances = [variance(side) for side in self._logs]
            reach = math.exp(min(self._reach(len(a), len(b)), 700))
            self.interval = self.value / reach, self.value * reach

    def verdict(self, margin: float) -> Verdict:
        """For times."""
        if self.interval is None:
            return "inconclusive"
        low, high = self.interval
        if 1 - margin <= low and high <= 1 + margin:
            return "same"
        return "slower" if low > 1 else "faster" if high < 1 else "inconclusive"

    def launches_to_settle(self, margin: float) -> int | None:
        """On each side, if the ratio and the noise stay as they are."""
        if self.interval is None:
            return max(_FEWEST_LAUNCHES, *map(len, self._logs))
        gap = math.log(self.value)
        room = max(abs(gap), min(math.log1p(margin) - gap, gap - math.log(max(1 - margin, 1e-9))))
        counts = range(min(map(len, self._logs)) + 1, MAX_LAUNCHES + 1)
        index = bisect_left(counts, True, key=lambda count: self._reach(count, count) < room)
        return counts[index] if index < len(counts) else None

    def _reach(self, *counts: int) -> float:
        parts = [each / count for each, count in zip(self._variances, counts, strict=True)]
        if not any(parts):
            return 0.0
        spread = sum(part**2 / (count - 1) for part, count in zip(parts, counts, strict=True))
        return t_between(self._confidence, max(1, sum(parts) ** 2 / spread)) * math.sqrt(sum(parts))
