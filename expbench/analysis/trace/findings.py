"""Why a step is not faster. Each rule needs its share of the step; docs/profiling.md lists them."""

from collections.abc import Iterator
from statistics import fmean, median

from expbench.analysis.trace.evidence import Evidence, Observed
from expbench.results.diagnosis import Finding

STRAGGLER, STRAGGLER_IN_EVERY_STEP = 0.20, 0.12
STRAGGLER_AMONG_CORES = 0.35  # one core of a shared machine can run 1.4 times slower for seconds
LATE_ALL_REDUCE = 0.15
EXPOSED = 0.25
STALL = 0.20
IDLE = 0.35
OPTIMIZER, UNFUSED_OPTIMIZER = 0.40, 0.25

_LATE = 0.85  # of backward's compute is done before it starts
_MANY_CALLS, _SMALL_BYTES = 20, 1 << 20
_BUCKETS_MB = (1, 2, 5, 10, 25, 50, 100)
_BUCKETS_WANTED = 6


def find_straggler(evidence: Evidence) -> tuple[int, float] | None:
    """The rank that waits least in every step, and for how long the others wait."""
    if not evidence.steps or len(evidence.steps[0]) < 2:
        return None
    suspects, delays = set(), []
    for step in evidence.steps:
        least, *others = sorted(step, key=lambda seen: seen.times.exposed_comm_us)
        suspects.add(least.activity.rank if least.calls else None)
        waits = median(seen.times.exposed_comm_us for seen in others)
        delays.append(waits - least.times.exposed_comm_us)
    rank, step_us = suspects.pop(), evidence.step_us
    is_steady = not suspects and min(delays) >= STRAGGLER_IN_EVERY_STEP * step_us
    share = STRAGGLER_AMONG_CORES if evidence.is_cpu_loopback else STRAGGLER
    # A delay that the timed steps had no room for was a passing one.
    least_delay = max(share * step_us, evidence.profiler_us)
    if rank is None or not is_steady or median(delays) < least_delay:
        return None
    return rank, median(delays)


def findings(evidence: Evidence) -> list[Finding]:
    if not evidence.steps:
        return []
    rules = (_straggler, _communication, _idle, _optimizer)
    return sorted((f for rule in rules for f in rule(evidence)), key=lambda f: -f.at_stake_ms)


def _finding(kind: str, at_stake_us: float, what: str, advice: str) -> Finding:
    override = advice if "=" in advice else None
    return Finding(kind, at_stake_us / 1000, f"{what}: try {advice}", override)


def _straggler(evidence: Evidence) -> Iterator[Finding]:
    if found := find_straggler(evidence):
        rank, delay = found
        what = f"{evidence.share(delay)} is spent waiting for rank {rank}"
        if _is_pipeline(evidence) and evidence.setting("parallelism.split") != "time":
            yield _finding("straggler", delay, f"{what}'s stage", "parallelism.split=time")
        else:
            what += ". Look for other load on its node; to see what it does"
            yield _finding("straggler", delay, what, f"profiler=full profiler.ranks=[{rank}]")


def _communication(evidence: Evidence) -> Iterator[Finding]:
    calls = evidence.sample.calls
    if not calls:
        return
    exposed = evidence.typical(lambda seen: seen.times.exposed_comm_us, min)
    if late := _late_all_reduce(evidence):
        yield late
        exposed -= 1000 * late.at_stake_ms
    if exposed < EXPOSED * evidence.step_us:
        return
    waits = f"{evidence.share(exposed)} waits for"
    if _is_pipeline(evidence):
        yield _finding(
            "pipeline_bubble", exposed, f"{waits} another stage", _fuller_pipeline(evidence)
        )
        return
    sizes = [call.bytes for call in calls if call.op == "all_reduce" and call.bytes]
    is_ddp = evidence.setting("parallelism.data", "ddp") in ("ddp", "zero1")
    is_split_finely = len(sizes) >= _MANY_CALLS and fmean(sizes) < _SMALL_BYTES
    if is_ddp and is_split_finely and (evidence.setting("parallelism.bucket_cap_mb") or 0) < 5:
        what = f"{waits} {len(sizes)} all-reduces of {fmean(sizes) / 1024:,.0f} KiB on average"
        yield _finding("small_collectives", exposed, what, "parallelism.bucket_cap_mb=25")
    else:
        what = f"{waits} {'more ' if late else ''}communication that no compute hides"
        yield _finding("exposed_communication", exposed, what, _less_traffic(evidence))


def _late_all_reduce(evidence: Evidence) -> Finding | None:
    """Gradients that could have left during backward, had they not waited for their bucket."""

    def at_stake(seen: Observed) -> float:
        reductions = [call for call in seen.calls if call.op == "all_reduce"]
        if not (seen.step.backward and reductions):
            return 0.0
        start, end = seen.step.backward
        work = seen.activity.compute.within
        during = [call for call in reductions if call.start >= start]
        late = [call for call in during if work(start, call.start) >= _LATE * work(start, end)]
        weights = [sum(c.bytes or c.end - c.start for c in calls) for calls in (late, during)]
        if not late or weights[0] < weights[1] / 2:
            return 0.0
        return min(seen.exposed_after(late[0].start), work(start, end))

    stake, setting = evidence.typical(at_stake, min), evidence.setting
    if stake < LATE_ALL_REDUCE * evidence.step_us:
        return None
    if setting("parallelism.data", "ddp") not in ("ddp", "zero1"):
        return None
    sizes = [call.bytes or 0 for call in evidence.sample.calls if call.op == "all_reduce"]
    subject = "one all-reduce that starts" if len(sizes) == 1 else "all-reduces that start"
    what = f"{evidence.share(stake)} waits for {subject} as backward ends"
    if evidence.is_cpu_loopback:
        what += " (on one machine, hiding it takes spare cores)"
    if setting("compiler.backend") and not setting("compiler.optimize_ddp"):
        return _finding("late_all_reduce", stake, what, "compiler.optimize_ddp=true")
    share_mb = sum(sizes) / 2**20 / _BUCKETS_WANTED if all(sizes) else 5
    cap = max((mb for mb in _BUCKETS_MB if mb <= share_mb), default=1)
    present = setting("parallelism.bucket_cap_mb") or max(sizes) / 2**20 or 25
    if cap >= min(present, max(sizes) / 2**20 or present):  # one parameter fills the bucket
        return None
    return _finding("late_all_reduce", stake, what, f"parallelism.bucket_cap_mb={cap}")


def _less_traffic(evidence: Evidence) -> str:
    setting, seen = evidence.setting, evidence.sample
    gathers = [call for call in seen.calls if call.op == "all_gather"]
    is_16_bit = str(setting("train.precision")).startswith("pure")
    if setting("train.allreduce_input"):
        return "train.allreduce_input=false"
    if setting("parallelism.tp", 1) > 1:
        return "parallelism=fsdp"
    if gathers and setting("parallelism.data") != "zero1":
        regathers = seen.step.backward and gathers[-1].start > seen.step.backward[0]
        if regathers and setting("parallelism.reshard_after_forward", True):
            return "parallelism.reshard_after_forward=false"
        if not (setting("parallelism.param_dtype") or is_16_bit):
            return "parallelism.param_dtype=bf16"
    elif setting("parallelism.comm_hook", "none") == "none" and not is_16_bit:
        return "parallelism.comm_hook=bf16"
    return _larger_batch(evidence)


def _idle(evidence: Evidence) -> Iterator[Finding]:
    stall = evidence.typical(lambda seen: seen.step.stall, min)
    if stall >= STALL * evidence.step_us:
        place = f" in `{name}`" if (name := evidence.sample.step.stall_place) else ""
        what = (
            f"{evidence.share(stall)} is one pause{place}, in which nothing runs. "
            "To see the Python behind it"
        )
        yield _finding("stall", stall, what, "profiler=full")
    # The profiler's own cost shows as idle time.
    idle = evidence.typical(lambda seen: seen.times.idle_us - seen.step.stall, min)
    if (idle := idle - evidence.profiler_us) >= IDLE * evidence.step_us:
        cause = "with the GPU waiting for the host" if evidence.is_gpu else "in Python"
        what = f"{evidence.share(idle)} goes by between operators, {cause}"
        is_compiled = evidence.setting("compiler.backend") == "inductor"
        override = _larger_batch(evidence) if is_compiled else "compiler=inductor"
        yield _finding("host_bound", idle, what, override)


def _optimizer(evidence: Evidence) -> Iterator[Finding]:
    def computing(seen: Observed) -> float:
        return seen.activity.compute.within(*seen.step.optimizer) if seen.step.optimizer else 0.0

    time_us, setting = evidence.typical(computing, median), evidence.setting
    what = f"{evidence.share(time_us)} is the optimizer"
    if setting("train.fused_optimizer") is False and setting("train.optimizer") != "sgd":
        if time_us >= UNFUSED_OPTIMIZER * evidence.step_us:
            yield _finding("optimizer", time_us, what, "train.fused_optimizer=true")
    elif time_us >= OPTIMIZER * evidence.step_us:
        can_shard = setting("parallelism.data") == "ddp" and setting("world_size") > 1
        override = "parallelism=zero1" if can_shard else _larger_batch(evidence)
        yield _finding("optimizer", time_us, what, override)


def _is_pipeline(evidence: Evidence) -> bool:
    sends = any(call.op in ("send", "recv", "send_recv") for call in evidence.sample.calls)
    return sends and evidence.setting("parallelism.pp", 2) > 1


def _fuller_pipeline(evidence: Evidence) -> str:
    microbatches = evidence.setting("train.microbatches")
    batch = evidence.setting("train.batch_size")
    if not microbatches:
        return "parallelism.schedule=interleaved_1f1b"
    more = f"train.microbatches={4 * microbatches}"
    return more if batch % (4 * microbatches) == 0 else f"{more} train.batch_size={4 * batch}"


def _larger_batch(evidence: Evidence) -> str:
    batch = evidence.setting("train.batch_size")
    return f"train.batch_size={2 * batch}" if batch else "a larger batch"
