"""What passes between the driver and a launch: the request, and each rank's raw record."""

from dataclasses import dataclass, field

from expbench.results.schema import Error, ModelFacts, Status


@dataclass(frozen=True)
class LaunchRequest:
    directory: str
    index: int
    steps: int | None  # once the first launch has chosen a count, the others keep to it


@dataclass
class CompileRecord:
    seconds: float
    graphs: int
    graph_breaks: int
    recompiles: int
    in_timed_steps: int


@dataclass
class MemoryRecord:
    after_build_bytes: int
    rss_bytes: int
    peak_bytes: int | None = None
    reserved_bytes: int | None = None


@dataclass
class RankRecord:
    """One rank's measurements in one launch. Facts that cannot vary are taken in the first only."""

    rank: int
    pid: int
    started_at: float
    step_ms: list[float]
    device_ms: list[float] | None
    phases_ms: dict[str, list[float]]
    losses: list[float | None]  # this rank's own, warm-up included
    log_every: int
    skipped_updates: int
    model: ModelFacts  # with this rank's share of the FLOPs
    memory: MemoryRecord
    compile: CompileRecord | None
    bucket_bytes: list[int] | None
    warnings: list[str] = field(default_factory=list)


@dataclass
class Failure:
    status: Status
    error: Error
    at: float


# Rank 0's log lines that start with this are shown while the job runs.
LIVE_PREFIX = "[live] "
