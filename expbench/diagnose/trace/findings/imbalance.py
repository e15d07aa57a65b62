"""Rules for time spent waiting for ranks that have more to do, or do it more slowly."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import isclose
from statistics import fmean

from expbench.diagnose.trace.evidence import Advice, Evidence
from expbench.diagnose.trace.observed import Observed
from expbench.diagnose.trace.stragglers import Delay
from expbench.diagnose.trace.summary import mean_parts
from expbench.results.diagnosis import PARTS, Finding, describe_ranks

OVERLOADED, OVERLOADED_WAIT = 1.25, 0.05  # a rank's tokens over the mean; the share of the step

# A rank that is late because of one of these gets that part's own finding.
_EXPLAINED = ("data", "idle_garbage_collection", "idle_allocator", "idle_compilation")
_COMPUTE = ("matmul", "attention", "other_kernels")
_EXPLAINING_SHARE = 0.2  # of a delay, for one part to be named as its cause


def imbalance_findings(evidence: Evidence, delays: list[Delay]) -> Iterator[Finding]:
    if overloaded := _overloaded_expert(evidence):
        yield overloaded
        return
    job = evidence.job
    is_cut_by_time = job and job.parallelism.split == "time" and not job.parallelism.split_points
    for delay in delays:
        cause, (part, excess_ms) = delay.straggler.cause, _largest_excess(evidence, delay)
        if part in _EXPLAINED and cause != "varying_rank":
            continue
        if cause == "varying_rank":
            # What a rank does after a step's last collective makes it late only in the next step.
            is_the_cause = excess_ms >= _EXPLAINING_SHARE * delay.straggler.delay_ms
            yield _varying_rank(evidence, delay, part if is_the_cause else None)
        elif cause == "heavy_stage" or (cause == "slow_rank_or_stage" and not is_cut_by_time):
            yield _heavy_stage(evidence, delay)
        else:
            yield _slow_rank(evidence, delay, part)


def _largest_excess(evidence: Evidence, delay: Delay) -> tuple[str, float]:
    """The part of the step in which the late ranks lose most against the others, and its ms."""
    late: list[Observed] = []
    others: list[Observed] = []
    for step, positions in zip(evidence.steps, map(set, delay.late), strict=True):
        for position in delay.peers:
            (late if position in positions else others).append(step[position])
    own, usual = mean_parts(late), mean_parts(others)
    return max(((part, own[part] - usual[part]) for part in PARTS), key=lambda each: each[1])


def _waiting(evidence: Evidence, delay: Delay) -> str:
    return f"{evidence.share(1000 * delay.straggler.delay_ms)} is spent waiting for"


def _straggler(
    evidence: Evidence, delay: Delay, saved_us: float, what: str, *choices: Advice
) -> Finding:
    delay_us = 1000 * delay.straggler.delay_ms
    return evidence.finding("straggler", delay_us, what, *choices, saved=saved_us / delay_us)


def _slow_rank(evidence: Evidence, delay: Delay, part: str) -> Finding:
    ranks = delay.straggler.ranks
    what = (
        f"{_waiting(evidence, delay)} {describe_ranks(ranks)}, whose largest excess is "
        f"{PARTS[part]}. Look for other load on its node, or for uneven batches"
    )
    what, advice = _look_closer(evidence, what, ranks[:1])
    return _straggler(evidence, delay, delay.saved_us, what, advice)


def _look_closer(evidence: Evidence, what: str, ranks: Sequence[int]) -> tuple[str, Advice]:
    if evidence.sample.activity.has_stacks:
        return what, Advice("reading its Python stacks in the trace")
    override = f"profiler=full profiler.ranks=[{ranks[0]}]" if ranks else "profiler=full"
    advice = Advice("torch.profiler.profile(with_stack=True)", override)
    return f"{what}; to see what it does", advice


def _heavy_stage(evidence: Evidence, delay: Delay) -> Finding:
    ranks, job = delay.straggler.ranks, evidence.job
    what = f"{_waiting(evidence, delay)} the stage of {describe_ranks(ranks)}"
    if delay.straggler.cause == "heavy_stage":
        what += ", which is heavier than the others on all of its ranks"
    else:
        what += ". The traces do not tell a heavy stage from a slow device"
    # One microbatch passes through all stages anyway.
    saved_us = evidence.unprofiled(delay.saved_us) * (1 - 1 / job.microbatches if job else 1)
    in_torch = "moving layers from that stage to the others"
    choices = Advice(in_torch, "parallelism.split=time"), Advice(in_torch)
    return _straggler(evidence, delay, saved_us, what, *choices)


def _varying_rank(evidence: Evidence, delay: Delay, part: str | None) -> Finding:
    what = f"{_waiting(evidence, delay)} a different rank from step to step"
    if part:
        what += f", whose largest excess is {PARTS[part]}"
    if part in _COMPUTE:
        what += ". Their work is uneven, as with uneven sequence lengths"
        advice = Advice("giving the ranks equal work, by packing or by batching similar lengths")
    elif part == "idle_garbage_collection":
        is_manual = evidence.job and evidence.job.train.manual_gc
        advice = Advice(
            "gc.disable(), with gc.collect() at the same steps on all ranks",
            None if is_manual else "train.manual_gc=true",
        )
    elif part == "data":
        advice = Advice("more DataLoader workers, or a larger prefetch_factor")
    else:
        what, advice = _look_closer(evidence, what, ())
    return _straggler(evidence, delay, delay.saved_us, what, advice)


def _overloaded_expert(evidence: Evidence) -> Finding | None:
    """All ranks dispatch equally many tokens. Each then returns as many as its experts received."""
    calls = [
        [call.bytes or 0 for call in observed.calls if call.op == "all_to_all"]
        for observed in evidence.steps[-1]
    ]
    if len(set(map(len, calls))) > 1:  # stages of a pipeline
        calls = [each for each in calls if len(each) == len(calls[0])]
    # Require that even-then-uneven pattern, since sharded embeddings have uneven all-to-alls too.
    returned = [
        back
        for out, back in pairwise(zip(*calls, strict=True))
        if min(out) == max(out) > 0
        and min(back) < max(back)
        and isclose(fmean(back), out[0], rel_tol=0.1)
    ]
    if not returned or (load := sum(map(max, returned)) / sum(map(fmean, returned))) < OVERLOADED:
        return None

    def waits_us(observed: Observed) -> float:
        return sum(wait for key, wait in observed.waits.items() if key[0] == "all_to_all")

    # With an even load, every rank would end at the mean of their times.
    if (waited := evidence.typical(waits_us, fmean)) < OVERLOADED_WAIT * evidence.step_us:
        return None
    waited = evidence.unprofiled(waited)
    what = (
        f"{evidence.share(waited)} waits in all-to-alls for an overloaded expert, whose rank gets "
        f"{load:.1f} times the mean number of tokens"
    )
    if experts := evidence.context.experts:
        what += f" (most of all expert {experts.busiest_expert} of {experts.busiest_layer})"
    is_ours = evidence.job and evidence.job.model.is_ours and "routing" in evidence.job.model.args
    advice = Advice(
        "a larger load-balancing loss, or a capacity limit for each expert",
        "model.args.routing=balanced" if is_ours else None,
    )
    return evidence.finding("overloaded_expert", waited, what, advice, Advice(advice.in_torch))
