"""One rank's part in one launch, from building the model to its record."""

import math
import os
import time
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from expbench.config.schema import Job
from expbench.engine import loop, memory, precision
from expbench.engine.build import build_step, build_workload
from expbench.engine.compile import Compilation
from expbench.engine.flops import FlopCounter
from expbench.engine.profiler import record_trace
from expbench.engine.pulse import Pulse
from expbench.engine.step import TrainStep
from expbench.models.nested import tensors_in
from expbench.parallel.ddp import bucket_bytes
from expbench.parallel.mesh import Mesh, build_mesh
from expbench.results.directory import RunDirectory
from expbench.results.samples import LaunchRequest, MemoryRecord, RankRecord
from expbench.results.schema import ModelFacts


def measure(
    job: Job, request: LaunchRequest, directory: RunDirectory, device: torch.device, pulse: Pulse
) -> RankRecord:
    mesh, compilation = build_mesh(job, device), Compilation(job)
    workload = build_workload(job)
    # What cannot differ between launches is taken in the first.
    flop_counter = FlopCounter(workload.module) if request.launch == dist.get_rank() == 0 else None
    facts = ModelFacts(
        parameters=sum(parameter.numel() for parameter in workload.module.parameters()),
        tokens_per_sample=workload.tokens_per_sample,
        compute_dtype=precision.compute_dtype(job, workload.module),
    )
    step, warnings = build_step(workload, job, mesh, compilation, request.pipeline)
    facts.input_shapes = [list(tensor.shape) for tensor in tensors_in(step.microbatches[0].inputs)]
    if job.verbose:
        print(step.model.module)

    precision.set_tf32(job)
    with precision.attention_backend(job):
        record = _time(step, mesh, compilation, pulse, request.steps, facts)
        if request.launch == 0 and device.type == "cpu":
            record.memory.peak_bytes = memory.cpu_peak_bytes(step, device)
        if request.launch == 0 and job.profiler.trace:
            record_trace(step, device, directory)
    record.warnings = [*warnings, *compilation.warnings()]
    if flop_counter:
        _count_flops(flop_counter, step, device, record)
    return record


def _time(
    step: TrainStep,
    mesh: Mesh,
    compilation: Compilation,
    pulse: Pulse,
    steps: int | None,
    facts: ModelFacts,
) -> RankRecord:
    job, device = step.job, mesh.device
    on_accelerator = device.type != "cpu"
    after_build_bytes = memory.resident_bytes(step, device)

    warm = loop.warm_up(step, device, pulse)
    compilation.end_warm_up()
    log_every = job.train.log_every
    if log_every is None:
        log_every = loop.choose_log_interval(warm, steps, device)
    # Autotuning inflates warm-up's peak; but a CUDA graph allocates only as it is recorded.
    if on_accelerator and not job.compiler.uses_cuda_graphs:
        torch.accelerator.reset_peak_memory_stats(device)

    pipeline = step.model.pipeline
    groups = mesh.groups() + (pipeline.ties.groups() if pipeline else [])
    dist.barrier()
    if warm:  # otherwise the first timed step still has to start up and compile
        _set_timeout(groups, pulse.collective_timeout_s(is_in_step=True))
    started_at = time.time()
    timed = loop.timed_steps(step, device, pulse, steps, log_every)
    pulse.beat()
    _set_timeout(groups, pulse.collective_timeout_s())

    usage = MemoryRecord(after_build_bytes, memory.peak_rss_bytes())
    if on_accelerator:
        usage.peak_bytes = torch.accelerator.max_memory_allocated(device)
        usage.reserved_bytes = torch.accelerator.max_memory_reserved(device)
    times = [sample.time for sample in timed]
    losses = [sample.loss for sample in (*warm, *timed) if sample.loss is not None]
    return RankRecord(
        rank=dist.get_rank(),
        pid=os.getpid(),
        started_at=started_at,
        step_ms=[time.wall_ms for time in times],
        device_ms=[time.device_ms for time in times if time.device_ms is not None] or None,
        phases_ms={name: [time.phases_ms[name] for time in times] for name in times[0].phases_ms},
        losses=[loss if math.isfinite(loss) else None for loss in losses],
        log_every=log_every,
        skipped_updates=sum(sample.update_skipped for sample in timed),
        model=facts,
        memory=usage,
        compile=compilation.record(),
        bucket_bytes=bucket_bytes(step.model.module),
        pipeline=pipeline.plan if pipeline else None,
    )


def _count_flops(
    counter: FlopCounter, step: TrainStep, device: torch.device, record: RankRecord
) -> None:
    try:
        count = counter.count(step, device)
    except Exception as error:  # the times are good, and must not be lost to this
        reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        record.warnings.append(
            f"FLOPs and MFU are unknown, because a copy of the model could not be run ({reason}). "
            "Make the model work after copy.deepcopy to get them."
        )
        return
    record.model.flops_per_step = count.flops
    if step.job.train.attention != "auto" and not count.uses_attention:
        record.warnings.append(
            "train.attention has no effect: the model never calls scaled_dot_product_attention."
        )


def _set_timeout(groups: list[dist.ProcessGroup], seconds: float) -> None:
    for group in groups:
        with suppress(RuntimeError):  # XCCL cannot change its timeout
            group.set_timeout(timedelta(seconds=seconds))
