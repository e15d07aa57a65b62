"""Timing a step and its phases: by the wall clock and, on an accelerator, by device events."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from time import perf_counter
from typing import Any, Self

import torch

from expbench.parallel.mesh import synchronize


@dataclass(frozen=True)
class StepTime:
    wall_ms: float
    device_ms: float | None
    phases_ms: dict[str, float]


class Stopwatch:
    """Runs from its creation. Each phase is charged the time since the one before it ended."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_accelerator = device.type != "cpu"
        self._open: list[str] = []
        synchronize(device)
        self._started = perf_counter()
        self._marks = [("", self._mark())]

    def phase(self, name: str) -> Self:
        """Its own context manager: a generator's would add microseconds to every phase."""
        self._open.append(name)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._marks.append((self._open.pop(), self._mark()))

    def stop(self) -> StepTime:
        synchronize(self._device)
        wall_ms = (perf_counter() - self._started) * 1000
        phases: dict[str, float] = defaultdict(float)
        for (_, start), (name, end) in pairwise(self._marks):
            phases[name] += (
                start.elapsed_time(end) if self._on_accelerator else (end - start) * 1000
            )
        return StepTime(wall_ms, sum(phases.values()) if self._on_accelerator else None, phases)

    def _mark(self) -> Any:
        if not self._on_accelerator:
            return perf_counter()
        # The host runs ahead of the device, so only the device knows when a phase ended.
        event = torch.Event(self._device, enable_timing=True)
        event.record()
        return event
