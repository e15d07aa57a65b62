"""The input to the findings: each traced step, on all ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import TYPE_CHECKING, NamedTuple

from expbench.diagnose.trace.observed import Observed
from expbench.results.diagnosis import Finding

if TYPE_CHECKING:
    from expbench.config.schema import Job
    from expbench.results.schema import Experts

_MOSTLY_HIDDEN, _PARTLY_HIDDEN = 1 / 3, 0.8  # the share of a cost that is on the critical path
_NEARLY_ALL = 0.9

Reduce = Callable[[list[float]], float]


@dataclass(frozen=True)
class Context:
    """What is known about the traced job, besides its trace."""

    job: "Job | None" = None  # None unless expbench built the step
    timed_step_us: float | None = None  # None unless expbench ran the job
    is_cpu_loopback: bool = False  # if so, communication runs on the same cores as compute
    experts: "Experts | None" = None
    slow_step_extra_us: float | None = None  # if a slow step recurs, how much longer it takes
    given: Mapping[str, str] = field(default_factory=dict)  # the job's overrides
    # Returns the part of an override that is not set already, or None if it would not work.
    checked: Callable[[str], str | None] = field(default=lambda override: override)
    # Always false unless the job is a script that expbench ran.
    acts_on_script: Callable[[str], bool] = field(default=lambda override: False)
    compute_dtype: str | None = None  # of most of its matmuls' FLOPs
    has_fast_bf16: bool | None = None
    # Of a compiled step's FLOPs. Its trace does not show what a compiled backward recomputes.
    recomputed_flops_share: float | None = None


class Advice(NamedTuple):
    in_torch: str  # in terms of PyTorch's API
    override: str | None = None  # the same advice, for a job that expbench runs


NO_ADVICE = Advice("")


class Measured(NamedTuple):
    """One problem's cost in a step."""

    share: float  # of the step, on the rank that it costs most
    critical_us: float
    detail: str
    rank: int | None  # set if the other ranks have much less of this cost


def after_first(times: list[float]) -> float:
    """The mean, for a cost that only some steps have. The first step's may be only start-up."""
    return fmean(times[1:] or times)


class Evidence:
    def __init__(self, steps: Sequence[Sequence[Observed]], context: Context) -> None:
        self.steps, self.context, self.job = steps, context, context.job
        self.sample = steps[-1][0]
        self.gpu = self.sample.activity.gpu
        self.step_us = self.typical(lambda observed: observed.span_us, max)
        self.profiler_us = max(0.0, self.step_us - (context.timed_step_us or self.step_us))

    def typical(
        self, measure: Callable[[Observed], float], over_ranks: Reduce, over_steps: Reduce = median
    ) -> float:
        """With `over_ranks=min`, time spent waiting for a late rank is excluded."""
        return over_steps([over_ranks(list(map(measure, step))) for step in self.steps])

    def cost(self, problem: str, over_steps: Reduce = median) -> Measured:
        def times(observed: Observed) -> tuple[float, float]:
            cost, index = observed.activity.costs.get(problem), observed.index
            return (float(cost.time_us[index]), float(cost.critical_us[index])) if cost else (0, 0)

        def critical_us(step: Sequence[Observed]) -> float:
            """The step shrinks by no more than any rank's own saving plus its wait for others."""
            savings = [times(observed)[1] for observed in step]
            waits = (observed.parts["waiting_for_rank"] for observed in step)
            return min(max(savings), *map(sum, zip(savings, waits, strict=True)))

        by_rank = {
            rank[-1]: over_steps([times(observed)[0] for observed in rank])
            for rank in zip(*self.steps, strict=True)
        }
        *others, worst = sorted(by_rank, key=by_rank.__getitem__)
        is_alone = others and by_rank[others[-1]] < by_rank[worst] / 2
        return Measured(
            share=by_rank[worst] / (self.typical(lambda x: x.span_us, max, over_steps) or 1),
            critical_us=over_steps(list(map(critical_us, self.steps))),
            detail=cost.detail if (cost := worst.activity.costs.get(problem)) else "",
            rank=worst.rank if is_alone else None,
        )

    def describe(self, cost: Measured, what: str, is_inflated: bool = True) -> str:
        """A cost that the profiler does not inflate is a larger share of the timed step."""
        where = "" if cost.rank is None else f" on rank {cost.rank}"
        time_us = cost.share * self.step_us
        text = f"{self.share(self.unprofiled(time_us) if is_inflated else time_us)}{where} {what}"
        if cost.critical_us < _MOSTLY_HIDDEN * time_us:
            text += " (mostly off the critical path, so fixing it alone saves little)"
        elif cost.critical_us < _PARTLY_HIDDEN * time_us:
            text += " (partly off the critical path)"
        return text

    def unprofiled(self, time_us: float) -> float:
        """Scales a time that the profiler inflates from the traced step down to the timed one."""
        return time_us * (1 - self.profiler_us / (self.step_us or 1))

    def share(self, time_us: float) -> str:
        """Of the step without the profiler, which savings are of too."""
        return f"{min(1, time_us / self.unprofiled(self.step_us)):.0%} of the step"

    def can_follow(self, advice: Advice) -> bool:
        override = self.override_of(advice)
        return advice != NO_ADVICE and (not override or bool(self.context.checked(override)))

    def finding(
        self, kind: str, cost_us: float, what: str, *choices: Advice, saved: float = 1.0
    ) -> Finding:
        """A finding with the first of `choices` that can be followed, and saves that share."""
        at_stake_ms = saved * min(cost_us, self.context.timed_step_us or cost_us) / 1000
        if not (advice := next(filter(self.can_follow, choices), None)):
            message = f"{what}. The usual remedy is in use already, or does not suit this job."
            return Finding(kind, at_stake_ms, message, None)
        if override := self.override_of(advice):
            override = self.context.checked(override)
        if saved < _NEARLY_ALL:
            what += f". To save about {saved:.0%} of that time"
        return Finding(kind, at_stake_ms, f"{what}: try {override or advice.in_torch}", override)

    def override_of(self, advice: Advice) -> str | None:
        """None if the job has no such key."""
        if not (override := advice.override):
            return None
        is_about_profiler = override.startswith("profiler") and self.context.timed_step_us
        has_key = self.job or is_about_profiler or self.context.acts_on_script(override)
        return override if has_key else None

    @property
    def larger_batch(self) -> Advice:
        """Doubling the batch halves the per-sample share of a fixed per-step cost."""
        if self.job and not self.batch_override(2):
            return NO_ADVICE
        return Advice("a batch of twice the size", self.batch_override(2))

    def batch_override(self, factor: int) -> str | None:
        """Multiplies the batch size. None if it is already the largest that fits.

        It changes every batch-size key that the user set, since the two keys must agree.
        """
        job, given = self.job, self.context.given
        if not job or given.get("train.batch_size") == "max":
            return None
        sizes = {
            "train.batch_size": job.batch_size,
            "train.global_batch_size": job.global_batch_size,
        }
        keys = [key for key in sizes if key in given] or ["train.batch_size"]
        return " ".join(f"{key}={factor * sizes[key]}" for key in keys)
