"""Rules for time in which nothing runs, because the host is doing something else."""

import math
from collections.abc import Iterator
from statistics import fmean

from expbench.diagnose.trace.evidence import Advice, Evidence, after_first
from expbench.diagnose.trace.observed import Observed
from expbench.diagnose.trace.steps import Marks
from expbench.results.diagnosis import Finding

DATA = 0.10
GARBAGE_COLLECTION = ALLOCATOR = COMPILATION = SYNCHRONIZATION = 0.05
SHARDING = 0.15
STALL = 0.20
IDLE_CPU, IDLE_GPU = 0.35, 0.10

_NEARLY_ALL = 0.8
_MIN_WORKERS, _MAX_WORKERS = 4, 16


def _data_loading(evidence: Evidence) -> Iterator[Finding]:
    if (cost := evidence.cost("data_loading", after_first)).share < DATA:
        return
    if cost.detail == "workers":
        factor = min(4, math.ceil(1 / max(1 - cost.share, 0.01)))
        advice = f"{factor} times the DataLoader(num_workers=...), or less work for each sample"
    else:  # one more than would just keep up
        count = math.ceil(cost.share / max(1 - cost.share, 0.01)) + 1
        pinned = ", pin_memory=True" if evidence.gpu else ""
        advice = f"DataLoader(num_workers={min(max(count, _MIN_WORKERS), _MAX_WORKERS)}{pinned})"
    what = evidence.describe(cost, "waits for the DataLoader", is_inflated=False)
    yield evidence.finding("data_loading", cost.critical_us, what, Advice(advice))


def _garbage_collection(evidence: Evidence) -> Iterator[Finding]:
    if (cost := evidence.cost("garbage_collection", fmean)).share >= GARBAGE_COLLECTION:
        advice = Advice(
            "gc.freeze() and gc.disable(), with gc.collect() at the same few steps on all ranks",
            None if evidence.job and evidence.job.train.manual_gc else "train.manual_gc=true",
        )
        what = evidence.describe(cost, "is Python's garbage collection")
        yield evidence.finding(
            "garbage_collection", evidence.unprofiled(cost.critical_us), what, advice
        )


def _allocator(evidence: Evidence) -> Iterator[Finding]:
    is_unmarked = evidence.sample.activity.steps.marks is Marks.NOTHING  # start-up allocates
    if (cost := evidence.cost("allocator", after_first)).share >= ALLOCATOR and not is_unmarked:
        what = evidence.describe(cost, "waits for cudaMalloc and cudaFree", is_inflated=False)
        what += ". Unless the code calls empty_cache(), memory is fragmented or nearly full"
        variable = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
        yield evidence.finding(
            "allocator", cost.critical_us, what, Advice(variable, f"+env.{variable}")
        )


def _compilation(evidence: Evidence) -> Iterator[Finding]:
    if (cost := evidence.cost("compilation", after_first)).share >= COMPILATION:
        what = evidence.describe(cost, "is spent compiling", is_inflated=False)
        what += ". Unless the trace began too early, the model is being recompiled"
        advice = Advice(
            "torch.compile(dynamic=True), or TORCH_LOGS=recompiles to see why",
            "compiler.dynamic=true",
        )
        logs = Advice("TORCH_LOGS=recompiles, to see why")
        yield evidence.finding("compilation", cost.critical_us, what, advice, logs)


def _sharding(evidence: Evidence) -> Iterator[Finding]:
    job = evidence.job
    if (cost := evidence.cost("fsdp_overhead")).share >= SHARDING:
        what = evidence.describe(cost, "is FSDP's work on the host, for each module")
        advice = Advice(
            "DistributedDataParallel if the model fits, or fully_shard() on fewer, larger modules",
            "parallelism=ddp" if job and job.dims.batch == job.dims.world_size else None,
        )
        at_stake_us = evidence.unprofiled(cost.critical_us)
        yield evidence.finding("fsdp_overhead", at_stake_us, what, advice, Advice(advice.in_torch))
    if (cost := evidence.cost("dtensor_overhead")).share >= SHARDING:
        what = evidence.describe(cost, "is DTensor's dispatch on the host")
        yield _compile_or_enlarge(
            evidence, "dtensor_overhead", evidence.unprofiled(cost.critical_us), what
        )


def _synchronization(evidence: Evidence) -> Iterator[Finding]:
    cost = evidence.cost("host_sync")
    if cost.critical_us < SYNCHRONIZATION * evidence.step_us:
        return
    what = (
        f"{evidence.share(cost.critical_us)} is lost because the host waits for the GPU, "
        f"longest in {cost.detail}"
    )
    advice = "keeping the value on the GPU, and reading it only every few steps"
    if cost.detail.startswith("a copy"):
        advice = "DataLoader(pin_memory=True) and .to(device, non_blocking=True)"
    elif "Synchronize`" in cost.detail:
        advice = "removing that call, unless it is there only to time the step"
    if job := evidence.job:
        can_pin = not job.data.pin_memory and "`data`" in cost.detail
    elif can_pin := "pageable" in cost.detail:
        what += ". Only a copy from pinned memory, with non_blocking=True, does not wait"
    override = "data.pin_memory=true" if can_pin else None
    choices = Advice(advice, override), Advice(advice)
    yield evidence.finding("host_sync", cost.critical_us, what, *choices)


def _stall(evidence: Evidence) -> Iterator[Finding]:
    """Reports only a pause that every rank has. A pause on one rank makes it a straggler."""

    def pause(observed: Observed) -> float:
        return float(observed.activity.costs["stall"].time_us[observed.index])

    stall, step_us, when = evidence.typical(pause, min), evidence.step_us, ""
    # Look for an occasional pause only in others' traces. expbench finds those in its timed steps.
    if stall < STALL * step_us and not evidence.context.timed_step_us:
        stall, when = evidence.typical(pause, min, after_first), " in some steps"
        step_us = evidence.typical(lambda observed: observed.span_us, max, after_first)
    is_hidden_without_syncs = evidence.cost("host_sync").critical_us >= _NEARLY_ALL * stall
    if stall >= STALL * step_us and not is_hidden_without_syncs:
        where = evidence.cost("stall", fmean).detail
        share = f"{stall / step_us:.0%} of the step" if when else evidence.share(stall)
        what = f"{share} is one pause{where}, in which nothing runs{when}"
        advice = Advice("moving that work out of the step, or to another thread")
        if not evidence.sample.activity.has_stacks:
            what += ". To see the Python behind it"
            advice = Advice("torch.profiler.profile(with_stack=True)", "profiler=full")
        yield evidence.finding("stall", stall, what, advice)


def _host_bound(evidence: Evidence) -> Iterator[Finding]:
    idle = float(evidence.typical(lambda x: x.activity.costs["host_bound"].time_us[x.index], min))
    # The profiler's own cost shows as idle time.
    idle -= evidence.profiler_us + evidence.cost("host_sync").critical_us
    share = idle / (evidence.unprofiled(evidence.step_us) or 1)
    if share < (IDLE_GPU if evidence.gpu else IDLE_CPU):
        return
    what = f"{share:.0%} of the step is spent between operators, in Python"
    if evidence.gpu:
        what = (
            f"The step is launch-bound: for {share:.0%} of it the GPU waits for the host, "
            f"which launches {evidence.cost('host_bound').detail}"
        )
    if evidence.sample.activity.has_stacks and not evidence.context.timed_step_us:
        what += " (with_stack=True slows the host, so check this without it)"
    yield _compile_or_enlarge(evidence, "host_bound", idle, what)


def _compile_or_enlarge(evidence: Evidence, kind: str, time_us: float, what: str) -> Finding:
    compiler = evidence.job and evidence.job.compiler
    choices = []
    if evidence.gpu and kind == "host_bound" and not (compiler and compiler.uses_cuda_graphs):
        in_torch = 'CUDA graphs, with torch.compile(mode="reduce-overhead")'
        choices.append(Advice(in_torch, "compiler=inductor compiler.mode=reduce-overhead"))
    if not (compiler and compiler.backend == "inductor"):
        choices.append(Advice("torch.compile", "compiler=inductor"))
    if any(map(evidence.can_follow, choices)):
        return evidence.finding(kind, time_us, what, *choices)
    return evidence.finding(kind, time_us, what, evidence.larger_batch, saved=1 / 2)


RANGE_RULES = (_data_loading, _garbage_collection, _allocator, _compilation)
IDLE_TIME_RULES = (_sharding, _synchronization, _stall, _host_bound)
