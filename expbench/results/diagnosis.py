"""What `expbench analyze --json` prints, and result.json holds as `diagnosis`."""

from dataclasses import dataclass, field
from typing import Literal

# The parts of a step, and what each is called. Every instant of a step is in exactly one.
PARTS = {
    "data": "waiting for data",
    "matmul": "matmuls",
    "attention": "attention",
    "other_kernels": "other kernels",
    "optimizer": "the optimizer",
    "copies": "memory copies",
    "fsdp": "FSDP's copies",
    "exposed_communication": "exposed transfers",
    "waiting_for_rank": "waiting for another rank",
    "idle_fsdp": "idle in FSDP's hooks",
    "idle_dtensor": "idle in DTensor's dispatch",
    "idle_synchronization": "idle after a synchronization",
    "idle_allocator": "idle in the allocator",
    "idle_garbage_collection": "idle in garbage collection",
    "idle_compilation": "idle while compiling",
    "idle_between_kernels": "idle between queued kernels",
    "idle_host": "idle in Python and dispatch",
}
# A timeline has one letter for each instant. It is stored, so a letter never changes its meaning.
PART_LETTERS = dict(zip(PARTS, "dmakocfxwFDSAGCKH", strict=True))
_NAMED_RANKS = 8


@dataclass
class Breakdown:
    """Compute, exposed communication, copies and idle add up to the span."""

    span_us: float
    compute_us: float
    comm_us: float
    exposed_comm_us: float
    copy_us: float
    idle_us: float
    overlap_pct: float | None  # None without communication


@dataclass
class StepBreakdown(Breakdown):
    step: str


@dataclass
class Operator:
    name: str
    count: int
    time_us: float
    operator: str | None = None  # what launched a kernel; None on CPU, where `name` is the operator


@dataclass
class ModuleUse:
    """Modules of one class, at the same path in repeated blocks. Times count compute only."""

    name: str
    type: str
    parent: str | None
    instances: int
    count: int  # calls
    time_us: float  # forward and backward, with its children
    self_us: float  # without its children
    forward_us: float
    backward_us: float


@dataclass
class RooflinePoint:
    """The calls of a matmul or attention operator that have the same input shapes."""

    operator: str
    shapes: list[list[int]]
    dtype: str
    count: int
    time_us: float
    flops: float  # of one call
    bytes: float
    tflops: float = 0.0
    gb_s: float = 0.0
    # The rest are None for a device whose peaks are not known.
    peak_tflops: float | None = None
    peak_gb_s: float | None = None
    bound: str | None = None  # compute or memory
    roofline_pct: float | None = None


@dataclass
class Timeline:
    """One step, sampled at evenly spaced instants."""

    step: str
    span_us: float
    parts: str  # in PART_LETTERS
    communicating: str  # x while a collective runs, hidden or not; otherwise a dot


@dataclass
class CollectiveUse:
    op: str
    count: int
    time_us: float  # includes time spent waiting for late ranks
    bytes: int | None  # total over all calls; None if the trace does not record it
    algbw_gb_s: float | None
    busbw_gb_s: float | None


@dataclass
class RankBreakdown(Breakdown):
    rank: int
    file: str
    device: str  # cpu or gpu
    steps: list[StepBreakdown]
    top_operators: list[Operator]
    collectives: list[CollectiveUse]
    files: list[str] = field(default_factory=list)  # `file` and those of later profiling cycles
    parts_ms: dict[str, float] = field(default_factory=dict)  # of its mean step
    top_modules: list[ModuleUse] = field(default_factory=list)
    roofline: list[RooflinePoint] = field(default_factory=list)
    timeline: Timeline | None = None
    dropped_events: int = 0  # events left out because their timestamps are impossible


@dataclass
class CriticalPath:
    """What the mean step waits for. Making anything else faster saves nothing."""

    host_ms: float
    compute_ms: float
    communication_ms: float
    ms_by_rank: dict[str, float]


@dataclass
class Summary:
    """The mean step of the mean rank."""

    steps: int
    step_ms: float
    parts_ms: dict[str, float]  # by the keys of PARTS; they add up to step_ms
    critical_path: CriticalPath
    message: str
    # The part of other_kernels whose operator and name are both unknown. None in older results.
    unclassified_ms: float | None = None
    # Set if the message points out a CPU's fp32 matmuls, for which there is no finding.
    fp32_matmul_share: float | None = None


@dataclass
class Finding:
    kind: str
    at_stake_ms: float  # the time per step that the advice should save
    message: str  # ends with what to try
    override: str | None
    rank: int | None = None  # the rank at fault, where one is known
    step: int | None = None  # where it began, in a watched run


# slow_rank_or_stage: in a pipeline, if the late rank has no known replica to compare with.
StragglerCause = Literal["slow_rank", "heavy_stage", "slow_rank_or_stage", "varying_rank"]


@dataclass
class Straggler:
    cause: StragglerCause
    ranks: list[int]  # the latest first; for varying_rank, those that were last in some step
    delay_ms: float  # behind the median of the others, in the median step


def describe_ranks(ranks: list[int]) -> str:
    named = ", ".join(map(str, sorted(ranks)[:_NAMED_RANKS]))
    if (more := len(ranks) - _NAMED_RANKS) > 0:
        named += f" and {more} more"
    return f"ranks {named}" if len(ranks) > 1 else f"rank {named}"


@dataclass
class SlowStepDiagnosis:
    """One of the slow steps that recur."""

    every: float  # in steps
    summary: Summary
    rank: int  # whose operators and modules these are
    top_operators: list[Operator]
    top_modules: list[ModuleUse]


@dataclass
class Diagnosis:
    ranks: list[RankBreakdown]
    straggler: int | None  # the rank that is late in every step
    findings: list[Finding]
    warnings: list[str] = field(default_factory=list)
    summary: Summary | None = None
    stragglers: list[Straggler] = field(default_factory=list)  # the costliest first
    slow_step: SlowStepDiagnosis | None = None  # the other fields describe the usual steps
    step_ms: float | None = None  # what the findings' savings are a part of
