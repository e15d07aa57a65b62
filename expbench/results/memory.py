"""What held a device's memory: `memory` in `analyze --json`. docs/memory.md describes it."""

from dataclasses import dataclass, field

# What each category is called. `other` is what is known to be in none of the rest.
CATEGORIES = {
    "parameters": "parameters",
    "optimizer_state": "optimizer state",
    "other": "other tensors",
    "unknown": "unknown",
    "gradients": "gradients",
    "activations": "activations",
    "temporary": "temporaries",
}


@dataclass
class Site:
    """A line of code, and the memory that it held."""

    file: str
    line: int
    bytes: int
    function: str = ""
    category: str = "unknown"  # of most of those bytes
    blocks: int = 0


@dataclass
class Fragmentation:
    reserved_bytes: int  # by the caching allocator
    free_bytes: int  # of those, in no tensor
    largest_free_bytes: int | None


@dataclass
class Growth:
    """From the end of the first step, which creates the optimizer's state, to that of the last."""

    steps: int
    bytes_per_step: float
    is_steady: bool  # whether most steps added memory
    top_sites: list[Site]  # what each added in one step


@dataclass
class Saving:
    """A change, and the memory that it would leave. It is estimated from what was held."""

    kind: str
    change: str
    bytes_left: int  # after a failure, a lower bound: the step had not reached its peak
    cost: str  # in words
    time_ratio: float | None = None  # the step's time with it over that without, where known
    may_fit: bool | None = None  # None if the capacity is unknown


@dataclass
class Usage:
    """Memory over the history, at the highest and the lowest point of each interval."""

    x: list[float]
    unit: str  # ms, or events if the snapshot has no times
    bytes: dict[str, list[int]]
    reserved_bytes: list[int] | None


@dataclass
class DevicePeak:
    file: str
    rank: int | None
    device: str
    peak_bytes: int
    ran_out: bool


@dataclass(kw_only=True)
class MemoryDiagnosis:
    """Of one device."""

    file: str
    rank: int | None = None
    device: str
    peak_bytes: int
    held_bytes: int  # the sum of the breakdown
    is_at_failure: bool  # whether the breakdown is of that moment, rather than of the peak
    by_category: dict[str, int]
    top_sites: list[Site]
    library_sites: list[Site]  # the same memory, by the lines of libraries that those lines call
    no_line_bytes: int
    before_history_bytes: int  # allocated before the history begins
    allocations: int  # in the history
    ran_out: bool = False
    oom_request_bytes: int | None = None
    oom_site: Site | None = None
    oom_library_site: Site | None = None
    oom_phase: str | None = None
    capacity_bytes: int | None = None  # what tensors could have had in all
    peak_reserved_bytes: int | None = None
    fragmentation: Fragmentation | None = None
    growth: Growth | None = None
    savings: list[Saving] = field(default_factory=list)  # the cheapest that may fit is first
    timeline: Usage | None = None
    devices: list[DevicePeak] = field(default_factory=list)  # all that were read
    notes: list[str] = field(default_factory=list)

    @property
    def is_fragmented(self) -> bool:
        """Whether the request that failed was smaller than the allocator's free memory."""
        free, request = self.fragmentation, self.oom_request_bytes
        return bool(self.is_at_failure and free and request and free.free_bytes >= request)


@dataclass
class OutOfMemory:
    """Why a job has the status `oom`. After a kill, most of it is unknown."""

    rank: int | None
    held_bytes: int | None = None  # in tensors, at the failure
    request_bytes: int | None = None
    capacity_bytes: int | None = None  # what tensors could have had in all
    memory: MemoryDiagnosis | None = None
