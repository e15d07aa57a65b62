"""What passes between the driver and a launch: the request, and each rank's raw record."""

from dataclasses import dataclass, field
from typing import Literal

from expbench.results.schema import MemoryTimeline, ModelFacts, PipelinePlan, Verification

Launch = int | Literal["verify"]  # the timed ones are numbered from 0


@dataclass(frozen=True)
class LaunchRequest:
    directory: str
    launch: Launch
    # What the first launch has chosen, the others keep to.
    steps: int | None = None
    pipeline: PipelinePlan | None = None


@dataclass
class CompileRecord:
    seconds: float
    graphs: int
    graph_breaks: int
    recompiles: int
    in_timed_steps: int


@dataclass
class MemoryRecord:
    rss_bytes: int
    after_build_bytes: int | None = None
    peak_bytes: int | None = None
    reserved_bytes: int | None = None
    timeline: MemoryTimeline | None = None


@dataclass
class TrafficRecord:
    """Bytes in a step."""

    gradient_bytes: int | None = None
    sent_to: dict[int, float] | None = None  # by rank, if every collective ran as a ring
    interface_tx: float | None = None  # the counters are the whole node's
    interface_rx: float | None = None


@dataclass
class RankRecord:
    """One rank's measurements in one launch. Facts that cannot vary are taken in the first only."""

    rank: int
    pid: int
    started_at: float
    step_ms: list[float]
    device_ms: list[float] | None
    phases_ms: dict[str, list[float]]
    losses: list[float | None]  # this rank's own, warm-up included; none before a pipeline's end
    log_every: int
    skipped_updates: int
    memory: MemoryRecord
    bucket_bytes: list[int] | None
    traffic: TrafficRecord
    # Rank 0 counts the FLOPs, of one data-parallel rank's batch.
    model: ModelFacts = field(default_factory=ModelFacts)
    compile: CompileRecord | None = None
    pipeline: PipelinePlan | None = None
    warnings: list[str] = field(default_factory=list)


@dataclass
class VerifyRecord:
    verification: Verification
    pipeline: PipelinePlan | None
    warnings: list[str]


@dataclass
class CollectiveSample:
    op: str
    bytes: int
    time_us: list[float]  # of one call, in each round of back-to-back calls
    wrong: int


# Rank 0's log lines that start with this are shown while the job runs.
LIVE_PREFIX = "[live] "
