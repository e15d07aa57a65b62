"""Putting faults into words."""

from expbench.results.diagnosis import describe_ranks
from expbench.results.units import duration, figure
from expbench.watch.findings.fault import MIN_STEPS, WAITING_PHASES, Fault
from expbench.watch.reading.steps import JobSteps
from expbench.watch.schema import WatchFinding

_WHERE = {
    "data": "waiting for data",
    "forward": "in forward",
    "backward": "in backward",
    "optimizer": "in the optimizer",
    "evaluation": "in calls without gradients",
    "checkpoint": "in saving checkpoints",
    "communication": "waiting for collectives",
    "other": "in the script's own code, outside the model and the DataLoader",
}
_MORE_WORKERS = "Try more DataLoader workers, or less work for each sample."
_MANUAL_GC = (
    "Try gc.freeze() and gc.disable(), with gc.collect() at the same few steps on all ranks."
)


def to_finding(fault: Fault, job: JobSteps) -> WatchFinding:
    first, last = (job.attempt.first_step + step for step in fault.interval)
    # A few fast steps at the end, or the wait for the next stall, do not show that it is over.
    is_over = job.is_usual[fault.interval.last + 1 :].sum() > max(MIN_STEPS, 2 * (fault.every or 0))
    when = f"From step {first:,} to {last:,}" if is_over else f"Since step {first:,}"
    if fault.episodes > 1 and not fault.every:
        when += f" ({fault.episodes} times)"
    ranks = fault.ranks or (list(job.attempt.ranks) if job.attempt.world_size == 1 else [])
    what, advice = _DESCRIBE[fault.kind](fault, job)
    return WatchFinding(
        kind=fault.kind,
        at_stake_ms=fault.ms_per_step,
        message=f"{when}, {what}. That cost {duration(fault.lost_ms / 1000)}. {advice}".strip(),
        rank=next(iter(ranks), None),
        ranks=sorted(ranks),
        step=first,
        last_step=last if is_over else None,
        phase=fault.phase,
        cause=fault.cause,
        lost_s=fault.lost_ms / 1000,
        every_steps=fault.every if fault.kind == "recurring_stall" else None,
    )


def _straggler(fault: Fault, job: JobSteps) -> tuple[str, str]:
    hosts = sorted({job.attempt.ranks[rank].facts["host"] for rank in fault.ranks})
    who = describe_ranks(fault.ranks) + (f" on {hosts[0]}" if len(hosts) == 1 else "")
    is_one = len(fault.ranks) == 1
    what = f"{who} {'is a straggler' if is_one else 'are stragglers'}: "
    spends = f"{'it spends' if is_one else 'each spends up to'} {figure(fault.ms_per_step)} ms"
    if fault.cause == "garbage_collection":
        return f"{what}{spends} a step in garbage collection", _MANUAL_GC
    if fault.cause == "uneven_inputs":
        return (
            f"{what}inputs are uneven, {fault.input_ratio:.1f} times the size of the others', and "
            f"{spends} a step more on them",
            "Give the ranks equal work, by packing or by batching similar lengths.",
        )
    what += f"{spends} a step more than the others {_WHERE[fault.phase or 'other']}"
    if fault.cause == "data":
        return what, "Look at its share of the data, and at the storage that its node reads."
    if fault.phase == "other":
        return what, "Look for work that only some ranks do."
    return what, "Look for other load on its node, or a throttled device."


def _slowdown(fault: Fault, job: JobSteps) -> tuple[str, str]:
    what = (
        f"steps have slowed down from {figure(fault.usual_ms)} ms to "
        f"{figure(fault.usual_ms + fault.ms_per_step)} ms for the same work"
    )
    if fault.cause == "compute":
        return f"{what}, on the GPU", "Look for another process on it, or throttling."
    if fault.phase is None:
        return f"{what}, in several phases", "Look for other load on the nodes, or throttling."
    what += f", {_WHERE[fault.phase]}"
    if fault.phase in WAITING_PHASES and job.attempt.world_size > 1:
        return what, "Ranks wait for each other there, so also suspect the network."
    return what, _MORE_WORKERS if fault.phase == "data" else ""


def _recurring_stall(fault: Fault, job: JobSteps) -> tuple[str, str]:
    who = describe_ranks(fault.ranks) if fault.ranks else "the job"
    what = (
        f"{who} stalls for {figure(fault.lost_ms / fault.episodes)} ms every "
        f"{fault.every:,.0f} steps ({fault.episodes:,} times)"
    )
    if fault.phase:
        what += f", {_WHERE[fault.phase]}"
    if fault.phase == "data":
        return what, (
            "If that is each epoch's start, try persistent_workers=True. If it is the number of "
            "DataLoader workers, they cannot keep up."
        )
    if fault.phase == "checkpoint":
        return what, "Try saving less often, or torch.distributed.checkpoint.async_save."
    if fault.phase == "evaluation":
        return (
            what,
            "Unless those are an agent's rollouts, evaluate less often or on fewer samples.",
        )
    return what, "Look for what the script does at those steps, such as logging."


def _garbage_collection(fault: Fault, job: JobSteps) -> tuple[str, str]:
    return f"Python's garbage collection takes {figure(fault.ms_per_step)} ms a step", _MANUAL_GC


def _data_loading(fault: Fault, job: JobSteps) -> tuple[str, str]:
    share = fault.ms_per_step / (fault.ms_per_step + fault.usual_ms)
    return f"{share:.0%} of the step waits for the DataLoader", _MORE_WORKERS


_DESCRIBE = {
    "straggler": _straggler,
    "slowdown": _slowdown,
    "recurring_stall": _recurring_stall,
    "garbage_collection": _garbage_collection,
    "data_loading": _data_loading,
}
