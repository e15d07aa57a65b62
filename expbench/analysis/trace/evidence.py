"""What the findings are drawn from: each traced step, on all ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from expbench.analysis.trace.activity import Activity, Step
from expbench.analysis.trace.breakdown import breakdown
from expbench.analysis.trace.calls import Call


class Observed:
    """One step on one rank."""

    def __init__(self, activity: Activity, step: Step) -> None:
        self.activity, self.step = activity, step
        self.times = breakdown(activity, step.start, step.end)
        self.calls: list[Call] = [c for c in activity.calls if step.start <= c.start < step.end]

    def exposed_after(self, instant: float) -> float:
        return breakdown(self.activity, instant, self.step.end).exposed_comm_us


@dataclass(frozen=True)
class Context:
    """What is known of the job behind the traces. It tempers findings, and never makes one."""

    settings: Mapping[str, Any]
    timed_step_us: float | None = None
    is_cpu_loopback: bool = False  # then the ranks' own cores are the network


class Evidence:
    def __init__(self, activities: Sequence[Activity], context: Context) -> None:
        by_name = [{step.name: step for step in each.steps} for each in activities]
        self.steps = [
            [Observed(each, steps[name]) for each, steps in zip(activities, by_name, strict=True)]
            for name in by_name[0]
            if all(name in steps for steps in by_name)
        ]
        self.is_cpu_loopback = context.is_cpu_loopback
        self.is_gpu = activities[0].is_gpu
        self.setting: Callable[..., Any] = context.settings.get
        self.step_us = self.typical(lambda seen: seen.times.span_us, max) if self.steps else 0.0
        self.profiler_us = max(0.0, self.step_us - (context.timed_step_us or self.step_us))

    def typical(
        self, measure: Callable[[Observed], float], over_ranks: Callable[[list[float]], float]
    ) -> float:
        """The median step's. Over ranks, `min` leaves out the waiting for a late one."""
        return median(over_ranks([measure(seen) for seen in step]) for step in self.steps)

    @property
    def sample(self) -> Observed:
        return self.steps[-1][0]

    def share(self, time_us: float) -> str:
        return f"{time_us / self.step_us:.0%} of the step"
