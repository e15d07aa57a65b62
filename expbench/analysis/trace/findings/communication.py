"""Rules for time spent waiting for collectives, and for the ranks that are late to them."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from math import isclose
from statistics import fmean, median

from expbench.analysis.trace.calls import POINT_TO_POINT
from expbench.analysis.trace.evidence import Advice, Evidence
from expbench.analysis.trace.observed import Observed
from expbench.analysis.trace.summary import mean_parts
from expbench.results.diagnosis import PARTS, Finding

STRAGGLER, STRAGGLER_IN_EVERY_STEP = 0.20, 0.12
STRAGGLER_AMONG_CORES = 0.35  # one core of a shared machine can run 1.4 times slower for seconds
LATE_ALL_REDUCE = 0.15
EXPOSED = 0.25
OVERLOADED, OVERLOADED_WAIT = 1.25, 0.05  # a rank's tokens over the mean; the share of the step

# An all-reduce is late if this share of backward is computed before it starts.
_LATE_BACKWARD_SHARE = 0.85
_MANY_CALLS, _SMALL_BYTES = 20, 1 << 20
_BUCKETS_MB = (1, 2, 5, 10, 25, 50, 100)
_TARGET_BUCKET_COUNT = 6
_MORE_MICROBATCHES = 4
# A rank that is late because of one of these gets that part's own finding.
_EXPLAINED = ("data", "idle_garbage_collection", "idle_allocator", "idle_compilation")


def find_straggler(evidence: Evidence) -> tuple[int, float] | None:
    """The rank that waits least in every step, and how long the others wait for it, in µs."""
    if len(evidence.steps[0]) < 2 or not evidence.step_us:
        return None
    suspects, delays = set(), []
    for step in evidence.steps:
        least, *others = sorted(step, key=lambda observed: observed.exposed_us)
        suspects.add(least.rank if least.calls and not least.activity.is_incomplete else None)
        delays.append(median(observed.exposed_us for observed in others) - least.exposed_us)
    rank, step_us = suspects.pop(), evidence.step_us
    is_steady = not suspects and min(delays) >= STRAGGLER_IN_EVERY_STEP * step_us
    share = STRAGGLER_AMONG_CORES if evidence.context.is_cpu_loopback else STRAGGLER
    # A delay smaller than the traced steps' slowdown was absent from the timed ones: ignore it.
    min_delay = max(share * step_us, evidence.profiler_us)
    if rank is None or not is_steady or median(delays) < min_delay:
        return None
    return rank, median(delays)


def _overloaded_expert(evidence: Evidence) -> Finding | None:
    """Every rank dispatches as many tokens, and then returns as many as its experts received."""
    calls = [
        [call.bytes or 0 for call in observed.calls if call.op == "all_to_all"]
        for observed in evidence.steps[-1]
    ]
    if len(set(map(len, calls))) > 1:  # stages of a pipeline
        calls = [each for each in calls if len(each) == len(calls[0])]
    # That pattern tells experts from sharded embeddings, whose all-to-alls are uneven too.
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
    what = (
        f"{evidence.share(waited)} waits in all-to-alls for an overloaded expert, whose rank gets "
        f"{load:.1f} times the mean number of tokens"
    )
    if experts := evidence.context.experts:
        what += f" (most of all expert {experts.busiest_expert} of {experts.busiest_layer})"
    is_ours = evidence.job and "routing" in evidence.job.model.args
    advice = Advice(
        "a larger load-balancing loss, or a capacity limit for each expert",
        "model.args.routing=balanced" if is_ours else None,
    )
    return evidence.finding("overloaded_expert", evidence.unprofiled(waited), what, advice)


def _straggler(evidence: Evidence) -> Iterator[Finding]:
    if overloaded := _overloaded_expert(evidence):
        yield overloaded
        return
    if not (found := find_straggler(evidence)):
        return
    rank, delay = found
    what, job = f"{evidence.share(delay)} is spent waiting for rank {rank}", evidence.job
    if _is_pipeline(evidence) and not (job and job.parallelism.split == "time"):
        advice = Advice("moving layers from that stage to the others", "parallelism.split=time")
        # Even stages all take the mean time, and one microbatch passes through all of them anyway.
        saved = evidence.unprofiled(delay) * (
            1 - 1 / (job.dims.pp if job else len(evidence.steps[0]))
        )
        saved *= 1 - 1 / job.microbatches if job else 1
        yield evidence.finding("straggler", saved, f"{what}'s stage", advice)
        return
    late, others = (
        mean_parts([x for step in evidence.steps for x in step if (x.rank == rank) == is_late])
        for is_late in (True, False)
    )
    part = max(PARTS, key=lambda part: late[part] - others[part])
    if part not in _EXPLAINED:
        what += (
            f", whose largest excess is {PARTS[part]}. Look for other load on its node, or for "
            "uneven batches; to see what it does"
        )
        advice = Advice(
            "torch.profiler.profile(with_stack=True)", f"profiler=full profiler.ranks=[{rank}]"
        )
        yield evidence.finding("straggler", delay, what, advice)


def _communication(evidence: Evidence) -> Iterator[Finding]:
    calls = evidence.sample.calls
    if not calls:
        return
    exposed = evidence.typical(_critical_exposed_us, min)
    if late := _late_all_reduce(evidence):
        yield late
        exposed -= 1000 * late.at_stake_ms
    if exposed < EXPOSED * evidence.step_us:
        return
    waits = f"{evidence.share(exposed)} waits for"
    exposed = evidence.unprofiled(exposed)
    if _is_pipeline(evidence):
        saved = exposed * (1 - 1 / _MORE_MICROBATCHES)
        yield evidence.finding(
            "pipeline_bubble", saved, f"{waits} another stage", _bubble_advice(evidence)
        )
        return
    sizes = [call.bytes for call in calls if call.op == "all_reduce" and call.bytes]
    has_many_small_calls = len(sizes) >= _MANY_CALLS and fmean(sizes) < _SMALL_BYTES
    if _may_use_ddp(evidence) and has_many_small_calls and (_bucket_cap_mb(evidence) or 0) < 5:
        what = f"{waits} {len(sizes)} all-reduces of {fmean(sizes) / 1024:,.0f} KiB on average"
        advice = _bucket_advice(25)
        if not evidence.sample.backward:
            advice = Advice(f"merging them; for gradients, {advice.in_torch}", advice.override)
        yield evidence.finding("small_collectives", exposed, what, advice)
    else:
        kind = "all-to-alls" if _main_op(evidence) == "all_to_all" else "communication"
        what = f"{waits} {'more ' if late else ''}{kind} that no compute hides"
        advice, share = _traffic_advice(evidence)
        comm_us = evidence.unprofiled(evidence.typical(lambda x: x.time_of(x.activity.comm), min))
        yield evidence.finding("exposed_communication", min(exposed, share * comm_us), what, advice)


def _critical_exposed_us(observed: Observed) -> float:
    return min(observed.exposed_us, observed.time_of(observed.activity.critical_comm))


def _late_all_reduce(evidence: Evidence) -> Finding | None:
    """Find gradients whose all-reduce could overlap backward, but waits for its bucket to fill."""

    def avoidable_us(observed: Observed) -> float:
        if not (backward := observed.backward):
            return 0.0
        activity, (start, end) = observed.activity, backward
        during = [x for x in observed.calls if x.op == "all_reduce" and x.start >= start]
        work = observed.time_of(activity.compute, start, end)
        done = activity.compute.within(start, [call.start for call in during])
        late = [x for x, us in zip(during, done, strict=True) if us >= _LATE_BACKWARD_SHARE * work]
        weights = [sum(c.bytes or c.end - c.start for c in calls) for calls in (late, during)]
        if not late or weights[0] < weights[1] / 2:
            return 0.0
        exposed = observed.time_of(activity.exposed, late[0].start)
        return min(exposed, work, _critical_exposed_us(observed))

    late_us, job = evidence.typical(avoidable_us, min), evidence.job
    if late_us < LATE_ALL_REDUCE * evidence.step_us or not _may_use_ddp(evidence):
        return None
    if evidence.context.is_cpu_loopback:  # hiding it would take cores from backward
        return None
    sizes = [call.bytes or 0 for call in evidence.sample.calls if call.op == "all_reduce"]
    subject = "one all-reduce that starts" if len(sizes) == 1 else "all-reduces that start"
    what = f"{evidence.share(late_us)} waits for {subject} as backward ends"
    if job and job.compiler.backend and not job.compiler.optimize_ddp:
        advice = Advice("torch._dynamo.config.optimize_ddp = True", "compiler.optimize_ddp=true")
        return evidence.finding("late_all_reduce", late_us, what, advice)
    share_mb = sum(sizes) / 2**20 / _TARGET_BUCKET_COUNT if all(sizes) else 5
    cap = max((mb for mb in _BUCKETS_MB if mb <= share_mb), default=1)
    largest_mb = max(sizes, default=0) / 2**20
    current_mb = _bucket_cap_mb(evidence) or largest_mb or 25
    if cap >= min(current_mb, largest_mb or current_mb):  # one parameter fills the bucket
        return None
    return evidence.finding("late_all_reduce", late_us, what, _bucket_advice(cap))


def _traffic_advice(evidence: Evidence) -> tuple[Advice, float]:
    """What to try, and the share of the communication that it removes."""
    job, observed = evidence.job, evidence.sample
    times, main_op = _time_by_op(evidence), _main_op(evidence)
    gathers = [call for call in observed.calls if call.op == "all_gather"]
    # Between the CPUs of one machine, converting to 16 bits takes as long as it saves.
    can_halve = not (
        evidence.context.is_cpu_loopback or (job and job.train.precision.startswith("pure"))
    )
    if job and job.train.allreduce_input:
        return Advice("", "train.allreduce_input=false"), 1
    if job and job.dims.ep > 1 and main_op == "all_to_all":
        # A token stays on its rank once in ep times.
        fewer = max(n for n in range(1, job.dims.ep) if job.dims.ep % n == 0)
        return Advice("", f"parallelism.ep={fewer}"), 1 - (1 - 1 / fewer) / (1 - 1 / job.dims.ep)
    if job and job.dims.tp > 1:
        return Advice("", "parallelism=fsdp"), 1 / 2
    if main_op == "all_to_all":  # its size grows with the batch
        return Advice(
            "overlapping it with other work (async_op=True), or sending fewer bits"
        ), 1 / 2
    if (
        job
        and job.dims.cp > 1
        and not job.parallelism.shards_parameters
        and main_op != "all_reduce"
    ):
        return Advice("", "parallelism.cp=1 parallelism.checkpointing=selective"), 1 / 2
    if gathers and not (job and job.parallelism.strategy.shards_optimizer_only):
        regathers = observed.backward and gathers[-1].start > observed.backward[0]
        if regathers and (job is None or job.parallelism.reshard_after_forward):
            override = "parallelism.reshard_after_forward=false"
            share = times["all_gather"] / 2 / (sum(times.values()) or 1)
            return Advice("FSDP's reshard_after_forward=False", override), share
        if can_halve and job and not job.parallelism.param_dtype:
            return Advice("", "parallelism.param_dtype=bf16"), 1 / 2
    elif can_halve and main_op == "all_reduce" and (not job or job.parallelism.comm_hook == "none"):
        hook = "overlapping it with compute; for fp32 gradients, DDP's bf16_compress_hook"
        return Advice(hook, "parallelism.comm_hook=bf16"), 1 / 2
    return evidence.larger_batch, 1 / 2


def _time_by_op(evidence: Evidence) -> dict[str, float]:
    times = defaultdict[str, float](float)
    for call in evidence.sample.calls:
        times[call.op] += call.end - call.start
    return times


def _main_op(evidence: Evidence) -> str:
    times = _time_by_op(evidence)
    return max(times, key=times.__getitem__)


def _is_pipeline(evidence: Evidence) -> bool:
    sends = any(call.op in POINT_TO_POINT for call in evidence.sample.calls)
    return sends and (evidence.job is None or evidence.job.dims.pp > 1)


def _may_use_ddp(evidence: Evidence) -> bool:
    return evidence.job is None or evidence.job.parallelism.uses_ddp


def _bucket_cap_mb(evidence: Evidence) -> float | None:
    return evidence.job.parallelism.bucket_cap_mb if evidence.job else None


def _bucket_advice(cap_mb: int) -> Advice:
    return Advice(
        f"DistributedDataParallel(bucket_cap_mb={cap_mb})", f"parallelism.bucket_cap_mb={cap_mb}"
    )


def _bubble_advice(evidence: Evidence) -> Advice:
    in_torch = f"{_MORE_MICROBATCHES} times the n_microbatches, or an interleaved schedule"
    if (job := evidence.job) is None:
        return Advice(in_torch)
    more = _MORE_MICROBATCHES * job.microbatches
    larger = f" train.batch_size={_MORE_MICROBATCHES * job.batch_size}" * bool(
        job.batch_size % more
    )
    return Advice(in_torch, f"train.microbatches={more}{larger}")


RULES = (_straggler, _communication)
