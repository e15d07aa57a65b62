"""Rules for time spent waiting for collectives."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from expbench.diagnose.trace.evidence import NO_ADVICE, Advice, Evidence
from expbench.diagnose.trace.observed import Observed
from expbench.diagnose.trace.stages import is_pipeline
from expbench.results.diagnosis import Finding

LATE_ALL_REDUCE = 0.15
EXPOSED = 0.25

# An all-reduce is late if this share of backward is computed before it starts.
_LATE_BACKWARD_SHARE = 0.85
_MANY_CALLS, _SMALL_BYTES = 20, 1 << 20
_BUCKETS_MB = (1, 2, 5, 10, 25, 50, 100)
_TARGET_BUCKET_COUNT = 6
_MORE_MICROBATCHES = 4


def communication_findings(evidence: Evidence) -> Iterator[Finding]:
    calls = evidence.sample.calls
    if not calls:
        return
    exposed = evidence.typical(_critical_exposed_us, min)
    if late := _late_all_reduce(evidence):
        yield late
        exposed -= 1000 * late.at_stake_ms
    if exposed < EXPOSED * evidence.step_us:
        return
    exposed = evidence.unprofiled(exposed)
    waits = f"{evidence.share(exposed)} waits for"
    if is_pipeline(evidence):
        what, saved = f"{waits} another stage", 1 - 1 / _MORE_MICROBATCHES
        yield evidence.finding(
            "pipeline_bubble", exposed, what, _bubble_advice(evidence), saved=saved
        )
        return
    sizes = [call.bytes for call in calls if call.op == "all_reduce" and call.bytes]
    has_many_small_calls = len(sizes) >= _MANY_CALLS and fmean(sizes) < _SMALL_BYTES
    if _may_use_ddp(evidence) and has_many_small_calls and (_bucket_cap_mb(evidence) or 0) < 5:
        what = f"{waits} {len(sizes)} all-reduces of {fmean(sizes) / 1024:,.0f} KiB on average"
        advice = _bucket_advice(evidence, 25)
        if not evidence.sample.backward:
            advice = Advice(f"merging them; for gradients, {advice.in_torch}", advice.override)
        yield evidence.finding("small_collectives", exposed, what, advice)
    else:
        kind = "all-to-alls" if _main_op(evidence) == "all_to_all" else "communication"
        what = f"{waits} {'more ' if late else ''}{kind} that no compute hides"
        choices = (each for each in _traffic_advice(evidence) if evidence.can_follow(each[0]))
        advice, share = next(choices, (evidence.larger_batch, 1 / 2))
        comm_us = evidence.unprofiled(evidence.typical(lambda x: x.time_of(x.activity.comm), min))
        saved = min(1, share * comm_us / exposed)
        yield evidence.finding("exposed_communication", exposed, what, advice, saved=saved)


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
    return evidence.finding("late_all_reduce", late_us, what, _bucket_advice(evidence, cap))


def _traffic_advice(evidence: Evidence) -> Iterator[tuple[Advice, float]]:
    """What to try, the best first, each with the share of the communication that it removes."""
    job, observed = evidence.job, evidence.sample
    times, main_op = _time_by_op(evidence), _main_op(evidence)
    gathers = [call for call in observed.calls if call.op == "all_gather"]
    # Between the CPUs of one machine, converting to 16 bits takes as long as it saves.
    can_halve = not (
        evidence.context.is_cpu_loopback or (job and job.train.precision.startswith("pure"))
    )
    if job and job.train.allreduce_input:
        yield Advice("", "train.allreduce_input=false"), 1
    if job and job.dims.ep > 1 and main_op == "all_to_all":
        # 1 / ep of the tokens stay on their rank.
        fewer = max(n for n in range(1, job.dims.ep) if job.dims.ep % n == 0)
        yield Advice("", f"parallelism.ep={fewer}"), 1 - (1 - 1 / fewer) / (1 - 1 / job.dims.ep)
    if job and job.dims.tp > 1:
        yield Advice("", "parallelism=fsdp parallelism.tp=1"), 1 / 2
    if main_op == "all_to_all":  # its size grows with the batch
        yield Advice("overlapping it with other work (async_op=True), or sending fewer bits"), 1 / 2
    if (
        job
        and job.dims.cp > 1
        and not job.parallelism.shards_parameters
        and main_op != "all_reduce"
    ):
        override = "parallelism.data=ddp parallelism.cp=1 parallelism.checkpointing=selective"
        yield Advice("", override), 1 / 2
    if gathers and not (job and job.parallelism.strategy.shards_optimizer_only):
        regathers = observed.backward and gathers[-1].start > observed.backward[0]
        if regathers and (job is None or job.parallelism.reshard_after_forward):
            override = "parallelism.reshard_after_forward=false"
            share = times["all_gather"] / 2 / (sum(times.values()) or 1)
            yield Advice("FSDP's reshard_after_forward=False", override), share
        if can_halve and job and not job.parallelism.param_dtype:
            yield Advice("", "parallelism.param_dtype=bf16"), 1 / 2
    elif can_halve and main_op == "all_reduce" and (not job or job.parallelism.comm_hook == "none"):
        hook = "overlapping it with compute; for fp32 gradients, DDP's bf16_compress_hook"
        yield _ddp_advice(evidence, hook, "parallelism.comm_hook=bf16"), 1 / 2


def _time_by_op(evidence: Evidence) -> dict[str, float]:
    times = defaultdict[str, float](float)
    for call in evidence.sample.calls:
        times[call.op] += call.end - call.start
    return times


def _main_op(evidence: Evidence) -> str:
    times = _time_by_op(evidence)
    return max(times, key=times.__getitem__)


def _may_use_ddp(evidence: Evidence) -> bool:
    return evidence.job is None or evidence.job.parallelism.uses_ddp


def _bucket_cap_mb(evidence: Evidence) -> float | None:
    return evidence.job.parallelism.bucket_cap_mb if evidence.job else None


def _bucket_advice(evidence: Evidence, cap_mb: int) -> Advice:
    in_torch = f"DistributedDataParallel(bucket_cap_mb={cap_mb})"
    return _ddp_advice(evidence, in_torch, f"parallelism.bucket_cap_mb={cap_mb}")


def _ddp_advice(evidence: Evidence, in_torch: str, override: str) -> Advice:
    """DDP's keys do not act on a script that all-reduces by other means."""
    has_key = evidence.job or evidence.sample.activity.uses_ddp
    return Advice(in_torch, override if has_key else None)


def _bubble_advice(evidence: Evidence) -> Advice:
    in_torch = f"{_MORE_MICROBATCHES} times the n_microbatches, or an interleaved schedule"
    if (job := evidence.job) is None:
        return Advice(in_torch)
    more = _MORE_MICROBATCHES * job.microbatches
    if not job.batch_size % more:
        return Advice(in_torch, f"train.microbatches={more}")
    larger = evidence.batch_override(_MORE_MICROBATCHES)
    return Advice(in_torch, f"train.microbatches={more} {larger}") if larger else NO_ADVICE
