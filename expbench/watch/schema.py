"""What `expbench analyze --json` prints for a watched run. docs/watching.md describes it."""

from dataclasses import dataclass, field
from typing import Literal

from expbench.diagnose.hangs.hang import Hang
from expbench.diagnose.trace.difference import Difference
from expbench.results.diagnosis import Finding
from expbench.results.memory import MemoryDiagnosis

Status = Literal["starting", "running", "hung", "finished", "failed", "killed", "ended"]
Cause = Literal["data", "compute", "garbage_collection", "uneven_inputs"]

# The parts of the wall time, and what each is called.
GOODPUT_PARTS = {
    "startup": "start-up",
    "training": "training steps",
    "data": "data",
    "evaluation": "evaluation",
    "checkpoints": "checkpoints",
    "stalls": "stalls",
    "restarts": "restarts",
    "tracing": "tracing by expbench",
    "shutdown": "shutdown",
}


@dataclass
class State:
    status: Status
    message: str
    exit_status: int | None = None  # minus the signal, if one ended the command

    @property
    def is_live(self) -> bool:
        return self.status in ("starting", "running", "hung")


@dataclass(kw_only=True)
class WatchFinding(Finding):
    at_stake_ms: float = 0.0  # for each step while it lasted
    message: str
    override: str | None = None
    ranks: list[int] = field(default_factory=list)  # all at fault; `rank` is the worst of them
    last_step: int | None = None  # None if it lasted to the last recorded step
    phase: str | None = None
    cause: Cause | None = None
    lost_s: float | None = None
    every_steps: float | None = None  # of a recurring stall
    bytes_per_step: float | None = None  # of memory growth
    out_of_memory_step: int | None = None
    trace: Difference | None = None  # A is a trace of healthy steps, and B one of these


@dataclass
class Goodput:
    wall_s: float
    parts_s: dict[str, float]  # by the keys of GOODPUT_PARTS; they add up to wall_s
    training_share: float | None
    lost_steps: int | None  # after the last checkpoint before a restart; None without checkpoints


@dataclass
class Speed:
    """Of the steps that are not warm-up, traced, compiling, evaluating or saving."""

    step_ms: float | None = None  # the median
    mean_step_ms: float | None = None
    phases_ms: dict[str, float] = field(default_factory=dict)  # means
    samples_per_s: float | None = None  # of the whole job
    tokens_per_s: float | None = None


@dataclass
class RankSummary:
    rank: int
    host: str
    steps: int
    step_ms: float | None  # this and the phases are means over the same steps as Speed
    phases_ms: dict[str, float]
    gc_ms: float | None
    samples_per_step: float | None
    tokens_per_step: float | None
    host_memory_bytes: float | None  # as last read
    device_memory_bytes: float | None


@dataclass
class AttemptSummary:
    first_step: int
    steps: int
    world_size: int
    missing_ranks: list[int]


@dataclass
class Stack:
    """Ranks whose threads were at the same lines."""

    ranks: list[int]
    text: str


@dataclass
class TraceFolder:
    folder: str  # relative to the run's
    first_step: int
    last_step: int
    trigger: str
    is_healthy: bool
    ranks: list[int]


@dataclass
class WatchAnalysis:
    command: list[str]
    state: State
    steps: int  # of all attempts
    world_size: int | None
    speed: Speed  # this and `ranks` describe the last attempt that took a step
    goodput: Goodput
    findings: list[WatchFinding]
    hang: Hang | None  # the last one
    stacks: list[Stack]  # in that hang; the culprits' first
    ranks: list[RankSummary]
    attempts: list[AttemptSummary]
    traces: list[TraceFolder]
    warnings: list[str]
    memory: MemoryDiagnosis | None = None  # of the last time that a rank ran out of it
    predict_command: str | None = None  # after that, or a kill for it: what prices the fixes
