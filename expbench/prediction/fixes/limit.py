"""The memory that a changed job has to fit in, and how far its prediction can be trusted."""

from dataclasses import dataclass
from typing import Self

from expbench.results.prediction import Prediction
from expbench.results.units import size
from expbench.sweep.fixes import Shortage

_MARGIN = 0.1  # of the capacity, for the error of a prediction and for fragmentation
_MARGIN_OF_TENSORS = 0.05  # they are predicted better than what the allocator reserves
_PROFILER_BYTES = 64 * 2**20  # measuring a CPU rank's peak loads torch's profiler
_NOTABLE, _TOO_MUCH = 0.05, 0.5  # unexplained memory, over what the job is predicted to need


@dataclass(frozen=True)
class MemoryLimit:
    capacity_bytes: int
    margin_bytes: float
    counts_only_tensors: bool
    outside_bytes: int  # what the libraries need, if the capacity already leaves it out
    predicted_bytes: int  # for the job itself
    unexplained_bytes: int  # what the real job needed beyond that. Every change is taken to keep it

    @classmethod
    def of(cls, shortage: Shortage, base: Prediction) -> Self:
        peak, reserved, needed = base.peak_bytes, base.reserved_bytes, base.needed_bytes
        assert peak and reserved and needed
        outside = needed - reserved if shortage.allocator_bytes else 0
        capacity = shortage.allocator_bytes or round(shortage.profile.memory_gib * 2**30)
        predicted = needed - outside
        limit = shortage.peak_limit_bytes
        # Of the two limits, the one that the job exceeds by more.
        only_tensors = limit is not None and peak / limit > predicted / capacity
        if limit and only_tensors:
            capacity, predicted = limit, peak
        unexplained = max(0, (shortage.measured_bytes or 0) - peak)
        if shortage.has_run_out:
            unexplained = max(unexplained, capacity - predicted)
        margin = capacity * (_MARGIN_OF_TENSORS if only_tensors else _MARGIN)
        if shortage.profile.is_cpu and shortage.allocator_bytes and not only_tensors:
            margin = max(margin, min(_PROFILER_BYTES, capacity / 4))
        return cls(capacity, margin, only_tensors, outside, predicted, unexplained)

    def needed(self, prediction: Prediction) -> int:
        assert prediction.peak_bytes and prediction.needed_bytes
        if self.counts_only_tensors:
            return prediction.peak_bytes + self.unexplained_bytes
        return prediction.needed_bytes - self.outside_bytes + self.unexplained_bytes

    @property
    def safe_bytes(self) -> float:
        return self.capacity_bytes - self.margin_bytes

    @property
    def is_explained(self) -> bool:
        return self.unexplained_bytes <= _TOO_MUCH * self.predicted_bytes

    @property
    def notes(self) -> list[str]:
        if self.unexplained_bytes <= _NOTABLE * self.predicted_bytes:
            return []
        gap = f"at least {size(self.unexplained_bytes)} more than the {size(self.predicted_bytes)}"
        if self.is_explained:
            return [f"The job needed {gap} that was predicted. These figures include the gap."]
        return [
            f"No changes were predicted, since the job needed {gap} that its step should take. "
            "Look for a leak, larger batches than the first, or memory that is not in tensors."
        ]
