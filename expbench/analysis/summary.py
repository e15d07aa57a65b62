"""From the ranks' raw records to the figures of result.json."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean, median

from expbench.analysis.peaks import peak_tflops
from expbench.analysis.statistics import summarize_times
from expbench.analysis.warnings import measurement_warnings
from expbench.config.schema import Job
from expbench.results.samples import RankRecord
from expbench.results.schema import (
    Communication,
    Compile,
    Environment,
    Launch,
    Memory,
    ModelFacts,
    Phases,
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
    model = _model(first)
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
        communication=Communication(bucket_bytes=first[0].bucket_bytes),
    )
    result.warnings = [*base.warnings, *measurement_warnings(job, result, launches)]
    return result


def _merge_ranks(ranks: Ranks) -> Launch:
    device_ms = [rank.device_ms for rank in ranks if rank.device_ms]
    return Launch(
        started_at=min(rank.started_at for rank in ranks),
        pids=[rank.pid for rank in ranks],
        step_ms=_slowest([rank.step_ms for rank in ranks]),
        device_ms=_slowest(device_ms) if device_ms else None,
        losses=[
            None if None in losses else fmean(losses)
            for losses in zip(*(rank.losses for rank in ranks), strict=True)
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


def _model(ranks: Ranks) -> ModelFacts:
    shares = [rank.model.flops_per_step for rank in ranks]
    flops = None if None in shares else sum(share or 0 for share in shares)
    return replace(ranks[0].model, flops_per_step=flops)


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
    return Memory(
        peak_bytes=_largest(peaks),
        per_rank_peak_bytes=known if known == peaks else None,
        after_build_bytes=max(record.after_build_bytes for record in records),
        reserved_bytes=reserved,
        reserved_share=reserved / capacity if reserved and capacity else None,
        rss_bytes=max(record.rss_bytes for record in records),
    )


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
