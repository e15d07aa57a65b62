"""Whether a predicted job fits: what the allocator and the libraries need beside its tensors."""

from collections.abc import Sequence

from expbench.config.hardware import Profile
from expbench.config.schema import Job
from expbench.prediction.timeline import Timeline
from expbench.results.prediction import Prediction


def add_fit(
    prediction: Prediction, timelines: Sequence[Timeline], job: Job, profile: Profile
) -> None:
    peak = max(timeline.peak for timeline in timelines)
    communicators = sum(size > 1 for size in (*job.dims.sizes.values(), job.dims.ep))
    outside_gib = profile.context_gib + communicators * profile.communicator_gib
    prediction.reserved_bytes = reserved = round(peak * (1 + profile.allocator_overhead))
    prediction.needed_bytes = reserved + round(outside_gib * 2**30)
    prediction.capacity_bytes = round(profile.memory_gib * 2**30)
    prediction.fits = prediction.needed_bytes <= prediction.capacity_bytes
