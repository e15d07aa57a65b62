"""Recording a step whose work depends on random numbers, as it does with LayerDrop."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import mean

from expbench.prediction import caveats
from expbench.prediction.events import Allocation, Recording
from expbench.prediction.recording.draws import GOLDEN, Draws

_EXTREMES = 1e-6, 1 - 1e-6
_WANTED_DRAWS, _MAX_STEPS = 32, 8  # for the mean

Record = Callable[[Draws, bool], Recording]  # the flag lets one block stand for those like it


def record_random_work(record: Record) -> Recording:
    """The heaviest step, with the one whose FLOPs are nearest to the mean as its `typical`."""
    draws = Draws(0.5)
    first = record(draws, True)
    if draws.has_others:
        first = record(Draws(0.5), False)
    found = _over_many_steps(record, first, draws.count) if draws.count else first
    if draws.has_others:
        found.caveats.append(caveats.RANDOM_NUMBERS)
    return found


def _over_many_steps(record: Record, first: Recording, draws_per_step: int) -> Recording:
    extremes = list(_those_that_run(record, (Draws(x, stride=0) for x in _EXTREMES), True))
    if [_weight(each) for each in extremes] == [_weight(first)] * len(_EXTREMES):
        return first

    samples = list(_those_that_run(record, _spread(draws_per_step), False)) or [first]
    expected = mean(map(_flops, samples))
    typical = min(samples, key=lambda each: abs(_flops(each) - expected))
    seen = [*extremes, *samples]
    heaviest, most = max(seen, key=_weight), max(map(_flops, seen))
    caveat = caveats.random_work(min(map(_flops, seen)), expected, most, _flops(typical))
    said = dict.fromkeys([*heaviest.caveats, *typical.caveats, caveat])
    return replace(heaviest, typical=typical, caveats=list(said))


def _spread(count: int) -> Iterator[Draws]:
    """Steps whose `count` draws are evenly spaced, so that each has its share of every outcome."""
    coprimes = (each for each in range(1, count + 1) if math.gcd(each, count) == 1)
    stride = min(coprimes, key=lambda each: abs(each / count - GOLDEN)) / count
    steps = min(_MAX_STEPS, math.ceil(_WANTED_DRAWS / count))
    for step in range(steps):
        yield Draws((step + 0.499) / steps, stride)  # not 0.5, which would fall on usual thresholds


def _those_that_run(record: Record, draws: Iterable[Draws], skips: bool) -> Iterator[Recording]:
    for each in draws:
        with suppress(Exception):  # a step that drops every layer has no backward
            yield record(each, skips)


def _flops(recording: Recording) -> float:
    return sum(segment.flops for segment in recording.segments)


def _weight(recording: Recording) -> tuple[int, float]:
    """The bytes that forward keeps for backward, and the FLOPs."""
    events = (event for segment in recording.segments for event in segment.forward)
    return sum(x.bytes for x in events if isinstance(x, Allocation)), _flops(recording)
