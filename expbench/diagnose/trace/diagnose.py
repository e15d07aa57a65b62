"""The whole analysis of a run directory, a folder or archive of traces, or one trace."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from expbench.diagnose.trace.breakdown import rank_breakdown
from expbench.diagnose.trace.evidence import Context, Evidence
from expbench.diagnose.trace.findings import findings
from expbench.diagnose.trace.findings.precision import with_fp32_share
from expbench.diagnose.trace.observed import Observed, common_steps
from expbench.diagnose.trace.ranks import Rank, group_by_rank
from expbench.diagnose.trace.reading import Reading, read_activities
from expbench.diagnose.trace.steps import Marks
from expbench.diagnose.trace.stragglers import find_stragglers
from expbench.diagnose.trace.summary import mean_parts, summarize_steps, timeline_of
from expbench.results.diagnosis import Diagnosis

# Warn if a traced step exceeds the timed step by more than this share of its own length.
_MAX_PROFILER_OVERHEAD = 1 / 3
_MAX_QUEUED_IDLE = 0.2
_MAX_FILE_WARNINGS = 10


@dataclass
class Traces:
    ranks: list[Rank]
    steps: list[list[Observed]]
    warnings: list[str]


def read_traces(path: Path, reading: Reading | None = None) -> Traces:
    activities, problems = read_activities(path, reading or Reading())
    warnings = [f"Left out: {problem}" for problem in problems]
    warnings += [warning for activity in activities for warning in activity.warnings]
    if (more := len(warnings) - _MAX_FILE_WARNINGS) > 1:
        warnings[_MAX_FILE_WARNINGS:] = [f"There are {more:,} more such warnings about files."]
    ranks, about_ranks = group_by_rank(activities)
    # A rank whose trace is incomplete would seem to be idle, and would limit the others' steps.
    compared = _complete(ranks) or ranks
    steps = common_steps(compared) or common_steps(compared[:1])
    warnings += [*about_ranks, *_step_warnings(ranks, steps)]
    whole = [step for step in steps if not any(x.activity.is_damaged[x.index] for x in step)]
    if not whole:
        warnings.append("Every step has dropped events, so time that looks idle may be their work.")
    elif len(whole) < len(steps):
        warnings.append(
            f"The summary and the findings leave out {len(steps) - len(whole)} of the "
            f"{len(steps)} steps, for their dropped events."
        )
    return Traces(ranks, whole or steps, warnings)


def diagnose(
    path: Path, context: Context | None = None, reading: Reading | None = None
) -> Diagnosis:
    traces = read_traces(path, reading)
    context = context or Context()
    steps, warnings = _usual_steps(traces.steps, context), traces.warnings
    evidence = Evidence(steps, context)
    delays = find_stragglers(evidence)
    stragglers, found = [delay.straggler for delay in delays], findings(evidence, delays)
    slow_ranks = (each.ranks[0] for each in stragglers if each.cause.startswith("slow_rank"))
    if evidence.profiler_us > _MAX_PROFILER_OVERHEAD * evidence.step_us:
        warnings.append(
            "The traced steps were much slower than the timed ones, so the trace overstates the "
            "host's share of a step. Try more profiler.warmup and profiler.steps."
        )
    summary = with_fp32_share(summarize_steps(steps), evidence)
    if summary.parts_ms["idle_between_kernels"] > _MAX_QUEUED_IDLE * summary.step_ms:
        warnings.append(
            "The GPU is often idle although work is queued. Either the trace lacks kernels, as it "
            "may those of CUDA graphs, or another process shares the GPU."
        )
    ranks = {rank.number: rank_breakdown(rank) for rank in traces.ranks}
    for observations in zip(*steps, strict=True):
        ranks[observations[0].rank].parts_ms = mean_parts(observations)
    for observed in sorted(steps, key=lambda step: step[0].span_us)[len(steps) // 2]:
        ranks[observed.rank].timeline = timeline_of(observed)
    return Diagnosis(
        ranks=list(ranks.values()),
        straggler=next(slow_ranks, None),
        findings=found,
        warnings=warnings,
        summary=summary,
        stragglers=stragglers,
        step_ms=evidence.unprofiled(evidence.step_us) / 1000,
    )


def _usual_steps(steps: list[list[Observed]], context: Context) -> list[list[Observed]]:
    """Drops any recurring slow step, which would be overweighted among the few traced steps."""
    if not context.slow_step_extra_us:
        return steps
    spans = [max(observed.span_us for observed in step) for step in steps]
    limit = min(spans) + context.slow_step_extra_us / 2
    return [step for step, span in zip(steps, spans, strict=True) if span <= limit]


def _complete(ranks: Sequence[Rank]) -> list[Rank]:
    kept = (Rank(x.number, [each for each in x.cycles if not each.is_incomplete]) for x in ranks)
    return [rank for rank in kept if rank.cycles]


def _step_warnings(ranks: Sequence[Rank], steps: Sequence[Sequence[Observed]]) -> Iterator[str]:
    if len(used := [observed.rank for observed in steps[0]]) < len(ranks):
        yield (
            f"The summary and the findings are of {len(used)} of the {len(ranks)} ranks, beginning "
            f"with rank {used[0]}: the traces of the others are incomplete, or of other steps."
        )
    marks = steps[0][0].activity.steps.marks
    if marks is Marks.OPTIMIZER:
        yield "The trace marks no steps, so each was taken to end with an optimizer's update."
    elif marks is Marks.RANGE:
        name = steps[0][0].name.rpartition("#")[0]
        yield f"The trace marks no steps, so each `{name}` range was taken to begin one."
    elif marks is Marks.NOTHING:
        yield (
            "The trace marks no steps, so all of it was taken as one. To leave out start-up, give "
            "the profiler a schedule and call profiler.step()."
        )
