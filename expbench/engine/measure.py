"""One rank's part in one launch, from building the model to its record."""

import math
import os
import time

import torch
import torch.distributed as dist

from expbench.config.schema import Job
from expbench.engine import loop, memory, precision
from expbench.engine.build import build_step, build_workload
from expbench.engine.compile import Compilation
from expbench.engine.instruments import (
    cuda_history,
    examine_model,
    examine_steps,
    snapshot_if_out_of_memory,
)
from expbench.engine.internals.groups import set_collective_timeout
from expbench.engine.pulse import Pulse
from expbench.engine.skeleton import Skeleton
from expbench.engine.step import TrainStep
from expbench.engine.traffic import interface_counters, observed_traffic
from expbench.models.nested import tensors_in
from expbench.models.workload import Workload
from expbench.parallel.ddp import bucket_bytes
from expbench.parallel.mesh import build_mesh
from expbench.results.directory import RunDirectory
from expbench.results.samples import LaunchRequest, RankRecord
from expbench.results.schema import ModelFacts


def measure(
    job: Job, request: LaunchRequest, directory: RunDirectory, device: torch.device, pulse: Pulse
) -> RankRecord:
    mesh, compilation = build_mesh(job, device), Compilation(job)
    with snapshot_if_out_of_memory(job, directory), precision.attention_backend(job):
        with cuda_history(job):
            workload = build_workload(job)
            # What cannot differ between launches is taken in the first.
            skeleton = Skeleton(workload.module) if request.launch == dist.get_rank() == 0 else None
            facts, gradient_bytes = _facts(workload, job), _gradient_bytes(workload, job)
            step, warnings = build_step(workload, job, mesh, compilation, request.pipeline)
            facts.input_shapes = [list(x.shape) for x in tensors_in(step.microbatches[0].inputs)]
            if job.verbose:
                print(step.model.module)
            after_build_bytes = memory.held_bytes(step, device)
            warm = loop.warm_up(step, device, pulse)
        compilation.end_warm_up()

        record = _time(step, device, pulse, warm, request.steps)
        record.model, record.compile = facts, compilation.record()
        record.memory.after_build_bytes = after_build_bytes
        record.traffic.gradient_bytes = gradient_bytes
        record.warnings = [*workload.caveats, *warnings, *compilation.warnings()]
        if request.launch == 0:
            examine_steps(step, device, directory, pulse, record)
    if skeleton:
        examine_model(skeleton, step, device, directory, record)
    return record


def _facts(workload: Workload, job: Job) -> ModelFacts:
    return ModelFacts(
        parameters=sum(parameter.numel() for parameter in workload.module.parameters()),
        tokens_per_sample=workload.tokens_per_sample,
        compute_dtype=precision.compute_dtype(job, workload.module),
    )


def _gradient_bytes(workload: Workload, job: Job) -> int | None:
    trained = (parameter for parameter in workload.module.parameters() if parameter.requires_grad)
    return None if job.train.mode == "forward" else sum(parameter.nbytes for parameter in trained)


def _time(
    step: TrainStep, device: torch.device, pulse: Pulse, warm: list[loop.Sample], steps: int | None
) -> RankRecord:
    log_every, pipeline = step.job.train.log_every, step.model.pipeline
    if log_every is None:
        log_every = loop.choose_log_interval(warm, steps, device)
    # Autotuning inflates warm-up's peak; but a CUDA graph allocates only as it is recorded.
    if device.type != "cpu" and not step.job.compiler.uses_cuda_graphs:
        torch.accelerator.reset_peak_memory_stats(device)

    dist.barrier()
    # With no warm-up, the first timed step still has to start up and compile.
    set_collective_timeout(pulse.collective_timeout_s(is_in_step=bool(warm)))
    started_at, before = time.time(), interface_counters()
    timed = loop.timed_steps(step, device, pulse, steps, log_every)
    dist.barrier()  # all that was sent has then arrived
    traffic = observed_traffic(before, len(timed))
    pulse.beat()
    set_collective_timeout(pulse.collective_timeout_s())
    dist.barrier()  # and nothing more was, before every rank had read its counters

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
        memory=memory.usage_so_far(device),
        traffic=traffic,
        bucket_bytes=bucket_bytes(step.model.module),
        pipeline=pipeline.plan if pipeline else None,
    )
