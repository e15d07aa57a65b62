"""Summaries of step times. Steps of one launch share its luck, so the unit is the launch."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean, median, stdev

from expbench.results.schema import Timing

_MANY = 500  # degrees of freedom, past which t hardly changes


def summarize_times(launches: Sequence[Sequence[float]]) -> Timing:
    medians = [median(launch) for launch in launches]
    steps = sorted(time for launch in launches for time in launch)
    return Timing(
        median=median(medians),
        mean=fmean(steps),
        std=stdev(steps) if len(steps) > 1 else None,
        min=steps[0],
        p90=quantile(steps, 0.90),
        p99=quantile(steps, 0.99),
        ci95=interval95(medians),
    )


def interval95(times: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval for the mean of independent times; None for fewer than two."""
    if len(times) < 2:
        return None
    half_width = t_critical(0.95, len(times) - 1) * stdev(times) / math.sqrt(len(times))
    return max(0.0, fmean(times) - half_width), fmean(times) + half_width


def relative_error(timing: Timing) -> float | None:
    """How far the interval reaches from the median on its longer side, as a share of the median."""
    if timing.ci95 is None:
        return None
    return max(abs(end - timing.median) for end in timing.ci95) / timing.median


def quantile(ordered: Sequence[float], fraction: float) -> float:
    """Linear interpolation between ranks, as numpy does by default."""
    position = fraction * (len(ordered) - 1)
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)


def t_between(confidence: float, freedom: float) -> float:
    """For Welch's fractional degrees of freedom: log t is nearly linear in their reciprocal."""
    below = min(math.floor(freedom), _MANY)
    low, high = (math.log(t_critical(confidence, whole)) for whole in (below, below + 1))
    return math.exp(low + (high - low) * min(1, (1 - below / freedom) * (below + 1)))


@cache
def t_critical(confidence: float, freedom: int) -> float:
    """The t with P(|T| < t) = confidence. scipy would cost more to import than a report takes."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        low, high = (angle, high) if _t_coverage(angle, freedom) < confidence else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _t_coverage(angle: float, freedom: int) -> float:
    """P(|T| < sqrt(freedom) tan(angle)): the finite series for whole degrees of freedom."""
    odd = freedom % 2
    term, series = math.cos(angle) ** odd, 0.0
    for power in range(odd, freedom - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    series *= math.sin(angle)
    return (angle + series) * 2 / math.pi if odd else series
