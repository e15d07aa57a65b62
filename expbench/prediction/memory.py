"""One rank's tensors in a simulated step: their bytes by category, and a log of each one."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from expbench.prediction import requests
from expbench.prediction.events import Allocation, Segment

_TRANSIENT = ("activations", "temporary")


@dataclass(slots=True)
class Usage:
    """What a run of recorded operators does to the memory."""

    allocations: list[Allocation] = field(default_factory=list)
    changes: dict[str, int] = field(default_factory=dict)  # by category
    peak: int = 0
    changes_at_peak: dict[str, int] = field(default_factory=dict)

    def add(self, allocation: Allocation) -> None:
        _, size, category = allocation
        self.allocations.append(allocation)
        self.changes[category] = self.changes.get(category, 0) + size
        if size > 0 and (total := sum(self.changes.values())) > self.peak:
            self.peak, self.changes_at_peak = total, dict(self.changes)

    def borrow(self, size: int) -> None:
        """For a buffer that lives only as long as one operator."""
        if size:
            self.add(Allocation(requests.SCRATCH, size, "temporary"))
            self.add(Allocation(requests.SCRATCH, -size, "temporary"))


class Memory:
    """The simulator's own tensors have keys. Recorded ones belong to the current microbatch."""

    def __init__(self) -> None:
        self.held: dict[str, int] = Counter()
        self.peak = self._total = 0
        self.held_at_peak: dict[str, int] = {}
        self.log: list[requests.Entry] = []
        self._tensors: dict[Hashable, tuple[str, int]] = {}  # their category and bytes, by key
        self._by_microbatch: dict[Hashable, Counter[str]] = {}
        self._microbatch: Hashable = None
        self._recorded = Counter[str]()  # what the current microbatch holds
        self._is_logged = True

    def allocate(
        self, category: str, sizes: Iterable[float], key: Hashable = None, stream: str = "compute"
    ) -> None:
        """One tensor for each size. Without a key, they stay for the whole job."""
        tensors = [round(size) for size in sizes if size >= 1]
        if key is not None:
            self._tensors[key] = category, sum(tensors)
        self._change(category, sum(tensors))
        if self._is_logged:
            self.log.append(requests.Allocated(key, tensors, stream))

    def free(self, key: Hashable, is_in_use: bool = False) -> None:
        """`is_in_use`: another stream still reads it, so the allocator cannot reuse it at once."""
        if key in self._tensors:
            category, size = self._tensors.pop(key)
            self._change(category, -size)
            self.log.append(requests.Freed(key, is_in_use))

    def borrow(self, category: str, sizes: Iterable[float], stream: str = "compute") -> None:
        """For buffers that live only as long as one operation."""
        self.allocate(category, sizes, "borrowed", stream)
        self.free("borrowed")

    def enter(self, microbatch: Hashable, is_logged: bool) -> None:
        """Begins a pass. A microbatch that only repeats the others can be left out of the log."""
        self._microbatch, self._is_logged = microbatch, is_logged
        self._recorded = self._by_microbatch.setdefault(microbatch, Counter())

    def leave(self) -> None:
        self._is_logged = True

    @property
    def microbatches_held(self) -> int:
        return len(self._by_microbatch)

    @property
    def microbatch_bytes(self) -> int:
        return self._recorded.total()

    def run(self, usage: Usage, segment: Segment) -> None:
        if self._total + usage.peak > self.peak:
            self.peak, self.held_at_peak = self._total + usage.peak, Counter(self.held)
            self.held_at_peak.update(usage.changes_at_peak)
        for category, size in usage.changes.items():
            self.held[category] += size
            self._recorded[category] += size
            self._total += size
        if self._is_logged and usage.allocations:
            self.log.append(requests.Ran(self._microbatch, segment, usage.allocations))

    def keep_gradient(self, size: int, key: Hashable) -> None:
        """The temporary that backward has just completed becomes a gradient with this key."""
        self._recorded["temporary"] -= size
        self._change("temporary", -size)
        self._change("gradients", size)
        self._tensors[key] = "gradients", size
        if self._is_logged:
            self.log.append(requests.Kept(self._microbatch, size, key))

    def drop_gradient(self, size: int) -> None:
        """It has been added to an earlier one."""
        self.keep_gradient(size, "added")
        self.free("added")

    def free_cache(self, segment: Segment) -> None:
        if segment.cached_bytes:
            self._recorded["activations"] -= segment.cached_bytes
            self._change("activations", -segment.cached_bytes)
            if self._is_logged:
                self.log.append(requests.CacheFreed(self._microbatch, segment))

    def end_microbatch(self) -> None:
        """A stage frees all that a microbatch allocated, wherever the recording does that."""
        held = self._by_microbatch.pop(self._microbatch)
        for category in sorted(_TRANSIENT, key=held.__getitem__, reverse=True):
            self._change(category, -held[category])
        if self._is_logged:
            self.log.append(requests.Ended(self._microbatch))

    def mark(self, moment: requests.Moment) -> None:
        self.log.append(moment)

    def _change(self, category: str, size: int) -> None:
        self.held[category] += size
        self._total += size
        if self._total > self.peak:
            self.peak, self.held_at_peak = self._total, dict(self.held)
