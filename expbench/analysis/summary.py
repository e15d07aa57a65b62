"""From the ranks' raw records to the figures of result.json."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean, median

from expbench.analysis.peaks import peak_tflops
from expbench.analysis.statistics import summarize_times
from expbench.analysis.traffic import summarize_traffic
from expbench.analysis.warnings import measurement_warnings
from expbench.config.resolve import oversubscription
from expbench.config.schema import Job
from expbench.results.samples import RankRecord, VerifyRecord
from expbench.results.schema import (
    Compile,
    Environment,
    Error,
    Launch,
    Memory,
    MemoryTimeline,
    ModelFacts,
    Phases,
    PipelinePlan,
    Result,
    Throughput,
)

Ranks = Sequence[RankRecord]  # one launch


def summarize(base: Result, job: Job, launches: Sequence[Ranks]) -> Result:
    """`base`, which holds what was known before any launch, with the measurements added."""
    if not launches:
        return base
    first = launches[0]
    merged = [_merge_ranks(ranks) for ranks in launches]
    step_ms = summarize_times([launch.step_ms for launch in merged])
    device_ms = [launch.device_ms for launch in merged if launch.device_ms]
    model = _model(first, job)
    nodes = base.environment.nodes if base.environment else []
    chosen = {"steps": len(first[0].step_ms), "log_every": first[0].log_every}

    result = replace(
        base,
        config=base.config | {"train": base.config["train"] | chosen},
        model=model,
        launches=merged,
        step_ms=step_ms,
        device_ms=summarize_times(device_ms) if device_ms else None,
        phases_ms=_phases(launches),
        throughput=_throughput(job, model, step_ms.median, base.environment),
        memory=_memory(launches, base.environment),
        compile=_compile(launches, merged),
        communication=summarize_traffic(launches, nodes, step_ms.median, job.device == "cpu"),
        pipeline=_pipeline(launches),
    )
    result.warnings = [*base.warnings, *measurement_warnings(job, result, launches)]
    return result


def with_environment(result: Result, job: Job, environment: Environment) -> Result:
    """Only the nodes themselves can say how many cores the ranks of a remote job have."""
    warnings = list(result.warnings)
    for node in environment.nodes if job.cluster.name != "local" else ():
        key = "cluster.ranks_per_node" if node.ranks_on_cpus == len(node.ranks) else "world_size"
        warnings += oversubscription(node.ranks_on_cpus, node.threads, node.cpus, key)
    cluster = result.config["cluster"] | {"threads_per_rank": environment.threads}
    config = result.config | {"cluster": cluster}
    return replace(
        result, environment=environment, config=config, warnings=list(dict.fromkeys(warnings))
    )


def with_verification(result: Result, record: VerifyRecord) -> Result:
    warnings = [*result.warnings, *record.warnings]
    result = replace(
        result, verification=record.verification, pipeline=record.pipeline, warnings=warnings
    )
    if (miss := record.verification.first_miss) is None:
        return result
    subject = {
        "loss": "the loss",
        "gradient": f"the gradient of {miss.parameter}",
        "parameter": f"{miss.parameter}, once updated,",
    }[miss.quantity]
    gap = "is not finite" if miss.error is None else f"has a relative error of {miss.error:.2g}"
    message = (
        f"At step {miss.step}, {subject} {gap} against one plain process (the tolerance is "
        f"{miss.tolerance:g}).\n  This set-up trains wrongly, unless the model draws random "
        "numbers other than for dropout."
    )
    return replace(result, status="mismatch", error=Error(miss.rank, message))


def _merge_ranks(ranks: Ranks) -> Launch:
    device_ms = [rank.device_ms for rank in ranks if rank.device_ms]
    return Launch(
        started_at=min(rank.started_at for rank in ranks),
        pids=[rank.pid for rank in ranks],
        step_ms=_slowest([rank.step_ms for rank in ranks]),
        device_ms=_slowest(device_ms) if device_ms else None,
        losses=[
            None if None in losses else fmean(losses)
            for losses in zip(*(rank.losses for rank in ranks if rank.losses), strict=True)
        ],
        compile_s=max((rank.compile.seconds for rank in ranks if rank.compile), default=None),
    )


def _slowest(times_by_rank: Iterable[Sequence[float]]) -> list[float]:
    return [max(times) for times in zip(*times_by_rank, strict=True)]


def _phases(launches: Sequence[Ranks]) -> Phases:
    """Each step's phases are those of its slowest rank, so that they add up to its time."""

    def launch_median(ranks: Ranks, phase: str) -> float:
        return median(
            max(ranks, key=lambda rank: rank.step_ms[step]).phases_ms[phase][step]
            for step in range(len(ranks[0].step_ms))
        )

    names = launches[0][0].phases_ms
    return Phases(**{name: median(launch_median(r, name) for r in launches) for name in names})


def _model(ranks: Ranks, job: Job) -> ModelFacts:
    facts = ranks[0].model
    flops = facts.flops_per_step
    return replace(facts, flops_per_step=None if flops is None else flops * job.data_parallel_ranks)


def _pipeline(launches: Sequence[Ranks]) -> PipelinePlan | None:
    def bubble(ranks: Ranks, step: int) -> float:
        waiting, forward, backward = (
            sum(rank.phases_ms[phase][step] for rank in ranks)
            for phase in ("waiting", "forward", "backward")
        )
        return waiting / (waiting + forward + backward)

    if (plan := launches[0][0].pipeline) is None:
        return None
    shares = [median(bubble(r, step) for step in range(len(r[0].step_ms))) for r in launches]
    return replace(plan, measured_bubble=median(shares))


def _throughput(
    job: Job, model: ModelFacts, step_ms: float, environment: Environment | None
) -> Throughput:
    steps_per_s = 1000 / step_ms
    samples_per_s = job.global_batch_size * steps_per_s
    peak = job.cluster.peak_tflops
    if peak is None and environment and model.compute_dtype:
        peak = peak_tflops(environment.device, model.compute_dtype)
    mfu = None
    if peak and model.flops_per_step is not None:
        mfu = model.flops_per_step * steps_per_s / (peak * 1e12 * job.ranks)
    return Throughput(
        samples_per_s=samples_per_s,
        tokens_per_s=samples_per_s * model.tokens_per_sample if model.tokens_per_sample else None,
        mfu=mfu,
        peak_tflops=peak,
    )


def _memory(launches: Sequence[Ranks], environment: Environment | None) -> Memory:
    records = [rank.memory for ranks in launches for rank in ranks]
    peaks = [
        _largest(rank.memory.peak_bytes for rank in same_rank)
        for same_rank in zip(*launches, strict=True)
    ]
    known = [peak for peak in peaks if peak is not None]
    reserved = _largest(record.reserved_bytes for record in records)
    capacity = environment.device_memory_bytes if environment else None
    timelines = [record.timeline for record in records if record.timeline]
    timeline = max(timelines, key=lambda each: sum(_at_peak(each).values()), default=None)
    return Memory(
        peak_by_category=_at_peak(timeline) if timeline else None,
        timeline=timeline,
        peak_bytes=_largest(peaks),
        per_rank_peak_bytes=known if known == peaks else None,
        after_build_bytes=_largest(record.after_build_bytes for record in records),
        reserved_bytes=reserved,
        reserved_share=reserved / capacity if reserved and capacity else None,
        rss_bytes=max(record.rss_bytes for record in records),
    )


def _at_peak(timeline: MemoryTimeline) -> dict[str, int]:
    peak = max(zip(*timeline.bytes.values(), strict=True), key=sum)
    return dict(zip(timeline.bytes, peak, strict=True))


def _largest(values: Iterable[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


def _compile(launches: Sequence[Ranks], merged: Sequence[Launch]) -> Compile:
    cold = [rank.compile for rank in launches[0] if rank.compile]
    if not cold:
        return Compile()
    warm = [launch.compile_s for launch in merged[1:] if launch.compile_s is not None]
    return Compile(
        cold_s=merged[0].compile_s,
        warm_s=median(warm) if warm else None,
        graphs=max(record.graphs for record in cold),
        graph_breaks=max(record.graph_breaks for record in cold),
        recompiles=max(record.recompiles for record in cold),
    )
