"""What the first launch goes on to do after its timed steps, where none of it can disturb them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist

from expbench.config.schema import Job
from expbench.engine import memory, profiler
from expbench.engine.flops import count_flops
from expbench.engine.graph import describe_graph, write_graph
from expbench.engine.internals.allocator import record_cuda_history, write_cuda_snapshot
from expbench.engine.pulse import Pulse
from expbench.engine.skeleton import Skeleton
from expbench.engine.step import TrainStep
from expbench.engine.traffic import bytes_sent_in_a_step
from expbench.results.directory import RunDirectory
from expbench.results.samples import RankRecord


def examine_steps(
    step: TrainStep, device: torch.device, directory: RunDirectory, pulse: Pulse, record: RankRecord
) -> None:
    """Every rank runs the same further steps, whether or not it is one that is profiled."""
    job = step.job
    if job.profiler.trace:  # first, so that its steps are most like the timed ones
        profiler.record_trace(step, device, directory, pulse)
    if job.profiler.nsys:
        record.warnings += profiler.mark_for_nsys(step, device, pulse)
    if job.profiler.memory or device.type == "cpu":
        pulse.beat()
        _examine_memory(step, device, directory, record)
    # A CUDA graph replays the collectives of tensor parallelism unseen.
    if job.ranks > 1 and not (job.compiler.uses_cuda_graphs and job.tensor_ranks > 1):
        pulse.beat()
        with _at_worst_a_warning("The bytes that a step should send are unknown", record):
            record.traffic.sent_to = bytes_sent_in_a_step(step)


def _examine_memory(
    step: TrainStep, device: torch.device, directory: RunDirectory, record: RankRecord
) -> None:
    job = step.job
    with cuda_history(job):
        timeline = memory.memory_timeline(step, device)
        if _takes_snapshots(job):
            write_cuda_snapshot(directory.snapshot_file(record.rank))
    if device.type == "cpu":
        record.memory.peak_bytes = memory.peak_bytes(timeline)
    if job.compiler.uses_cuda_graphs:
        record.warnings.append(
            "There is no memory timeline, since a CUDA graph's replay allocates nothing. "
            "Read the snapshot, or profile without CUDA graphs."
        )
    elif job.profiler.memory and record.rank in job.profiled_ranks:
        record.memory.timeline = timeline


def examine_model(
    skeleton: Skeleton,
    step: TrainStep,
    device: torch.device,
    directory: RunDirectory,
    record: RankRecord,
) -> None:
    job, mend = step.job, " Make the model work after copy.deepcopy."
    with _at_worst_a_warning("FLOPs and MFU are unknown", record, mend):
        question = partial(count_flops, with_backward=job.train.mode != "forward")
        count = skeleton.examine(question, step, device)
        record.model.flops_per_step = count.flops * len(step.microbatches)
        if job.train.attention != "auto" and not count.uses_attention:
            record.warnings.append(
                "train.attention has no effect: the model never calls scaled_dot_product_attention."
            )
    if job.profiler.graph:
        with _at_worst_a_warning("The autograd graph was not drawn", record, mend):
            source = skeleton.examine(describe_graph, step, device)
            record.warnings += write_graph(source, directory)


@contextmanager
def cuda_history(job: Job) -> Iterator[None]:
    """It slows every allocation, so it is off in the timed steps. An error leaves it on."""
    if _takes_snapshots(job):
        record_cuda_history(True)
    yield
    if _takes_snapshots(job):
        record_cuda_history(False)


@contextmanager
def snapshot_if_out_of_memory(job: Job, directory: RunDirectory) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        if job.profiler.memory and job.device == "cuda":
            write_cuda_snapshot(directory.snapshot_file(dist.get_rank()))
        raise


def _takes_snapshots(job: Job) -> bool:
    return job.profiler.memory and job.device == "cuda" and dist.get_rank() in job.profiled_ranks


@contextmanager
def _at_worst_a_warning(loss: str, record: RankRecord, mend: str = "") -> Iterator[None]:
    """The times are good, and must not be lost to a side show."""
    try:
        yield
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        record.warnings.append(f"{loss} ({reason}).{mend}")
