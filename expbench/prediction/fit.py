"""Whether a predicted job fits: what the allocator and the libraries need beside its tensors."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

from expbench.config.hardware import Profile
from expbench.config.schema import Job
from expbench.prediction.allocator import ALLOCATOR_VARIABLES, Block, CachingAllocator
from expbench.prediction.memory import Memory
from expbench.prediction.requests import two_steps
from expbench.prediction.timeline import Timeline
from expbench.results.prediction import Prediction

_REPLAYED_RANKS = 2  # of a pipeline: those whose tensors take the most
_TIGHT = (
    "The job fits only because the allocator releases its cached memory when the GPU is full, "
    "which slows a step. +env.PYTORCH_ALLOC_CONF=expandable_segments:True would leave more room."
)


def add_fit(
    prediction: Prediction, timelines: Sequence[Timeline], job: Job, profile: Profile
) -> None:
    communicators = sum(size > 1 for size in (*job.dims.sizes.values(), job.dims.ep))
    outside = round((profile.context_gib + communicators * profile.communicator_gib) * 2**30)
    capacity = round(profile.memory_gib * 2**30)
    fullest = heapq.nlargest(_REPLAYED_RANKS, timelines, key=lambda timeline: timeline.peak)
    room = capacity - outside
    if profile.allocator_overhead is None and _has_expandable_segments(job):
        profile = replace(profile, allocator_overhead=0.0)
    reserved, releases = max(_reserved(timeline.memory, profile, room) for timeline in fullest)
    prediction.reserved_bytes, prediction.needed_bytes = reserved, reserved + outside
    prediction.capacity_bytes = capacity
    prediction.fits = reserved <= room
    if prediction.fits and releases:
        prediction.warnings.append(_TIGHT)


def _has_expandable_segments(job: Job) -> bool:
    """They hardly fragment."""
    options = (job.env.get(name, "").replace(" ", "") for name in ALLOCATOR_VARIABLES)
    return any("expandable_segments:True" in each for each in options)


def _reserved(memory: Memory, profile: Profile, room: int) -> tuple[int, bool]:
    """The most that the allocator reserves, and whether it had to release cached segments.

    It goes beyond `room` only where a real one would fail, and by no more than it has to.
    """
    if profile.allocator_overhead is not None or profile.is_cpu:
        return round(memory.peak * (1 + (profile.allocator_overhead or 0))), False
    allocator, blocks = CachingAllocator(max(room, memory.peak)), dict[int, Block]()
    for number, size, stream in two_steps(memory.log):
        if size:
            blocks[number] = allocator.allocate(size, stream)
        else:
            allocator.free(blocks.pop(number))
    return max(allocator.peak_reserved, memory.peak), allocator.retries > 0
