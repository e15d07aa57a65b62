"""result.json. What was not measured is None, never 0. docs/results.md describes every field."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

import msgspec

from expbench.config.keys import updated
from expbench.config.schema import Job
from expbench.config.warnings import JobWarning
from expbench.results.diagnosis import Diagnosis
from expbench.results.facts import (
    MemoryTimeline,
    ModelFacts,
    PipelinePlan,
    ScriptChange,
    SlowStep,
    Verification,
)
from expbench.results.memory import OutOfMemory
from expbench.results.prediction import Remedy

SCHEMA_VERSION = 3  # results/migrate.py has the earlier ones

Status = Literal[
    "pending", "running", "ok", "failed", "oom", "timeout", "cancelled", "mismatch", "skipped"
]
OPEN: tuple[Status, ...] = ("pending", "running")
FINISHED: tuple[Status, ...] = ("ok", "skipped")  # statuses that `resume` does not run again


@dataclass
class Error:
    rank: int | None
    message: str
    # After a hang, the stack of each rank; None for a rank that did not respond.
    stacks: list[str | None] | None = None


@dataclass
class Node:
    name: str  # as the cluster knows it
    hostname: str
    ranks: list[int]
    threads: int
    cpus: int
    ranks_on_cpus: int  # all ranks on these CPUs; exceeds len(ranks) if nodes share a machine
    devices: list[str]
    interface: str
    address: str
    versions: dict[str, str]
    fabric: str | None = None  # InfiniBand or EFA, if the node has it
    transport: str | None = None  # the network that NCCL chose between nodes
    # With collectives.check_nodes.
    matmul_tflops: float | None = None  # of its slowest rank
    link_gb_s: float | None = None  # to the faster of its two neighbours


@dataclass
class Environment:
    versions: dict[str, str]
    hostname: str
    platform: str
    cpu: str
    cores: int
    memory_bytes: int
    device: str
    device_memory_bytes: int | None
    backend: str
    threads: int
    start_method: str
    variables: dict[str, str]
    tuning: list[str] = field(default_factory=list)
    git_commit: str | None = None
    git_dirty: bool | None = None
    nodes: list[Node] = field(default_factory=list)
    slurm_job: str | None = None
    has_fast_bf16: bool | None = None  # whether the device has instructions for bf16 matmuls


@dataclass
class Launch:
    started_at: float
    pids: list[int]
    step_ms: list[float]
    device_ms: list[float] | None
    losses: list[float | None]  # None stands for a loss that was not finite
    compile_s: float | None
    turns: int = 0  # in `expbench ab`, the number of turns that it took with the other side
    round: str | None = None  # the same for the launches of one round of a sweep
    samples_per_step: float | None = None
    tokens_per_step: float | None = None


@dataclass
class Timing:
    median: float
    mean: float
    std: float | None
    min: float
    p90: float
    p99: float
    ci95: tuple[float, float] | None
    basis: Literal["mean", "median"] = "mean"  # what throughput and `ci95` come from

    @property
    def relative_error(self) -> float | None:
        """The larger of the interval's two half-widths around the mean, as a share of it."""
        if self.ci95 is None:
            return None
        return max(abs(end - self.mean) for end in self.ci95) / self.mean


@dataclass
class Revision:
    commit: str
    subject: str
    depth: int  # the number of commits in its history, which orders a branch's commits


@dataclass
class Phases:
    zero_grad: float | None = None
    forward: float | None = None
    backward: float | None = None
    waiting: float | None = None  # time spent waiting for another pipeline stage
    optimizer: float | None = None
    data: float | None = None  # waiting for a DataLoader, and copying its batch to the device
    other: float | None = None  # all but `data`, in a script or a step of the user's own


@dataclass
class Throughput:
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    mfu: float | None = None
    peak_tflops: float | None = None
    mfu_causal: float | None = None
    hfu: float | None = None
    samples_per_step: float | None = None  # the mean, over all ranks
    peak_of: str | None = None  # the dtype whose peak `peak_tflops` is, or the key that gave it
    tokens_per_step: float | None = None  # without padding
    padding_share: float | None = None  # of the positions that the model computes


@dataclass
class Energy:
    joules_per_step: float | None = None  # over all devices
    tokens_per_joule: float | None = None
    source: str | None = None
    clock_mhz: float | None = None
    lowest_clock_mhz: float | None = None
    throttled_share: float | None = None  # of the timed steps, on the GPU where it is largest
    throttle_reasons: list[str] = field(default_factory=list)


@dataclass
class Experts:
    """How evenly one step's tokens were routed. An imbalance is the largest load over the mean."""

    imbalance: float
    rank_imbalance: float | None  # among the ranks of expert parallelism
    idle_share: float  # of the experts, which got no token
    busiest_layer: str
    busiest_expert: int


@dataclass
class Memory:
    peak_bytes: int | None = None
    per_rank_peak_bytes: list[int] | None = None
    after_build_bytes: int | None = None
    reserved_bytes: int | None = None
    reserved_share: float | None = None
    rss_bytes: int | None = None
    peak_by_category: dict[str, int] | None = None
    timeline: MemoryTimeline | None = None


@dataclass
class Compile:
    cold_s: float | None = None
    warm_s: float | None = None
    graphs: int | None = None
    graph_breaks: int | None = None
    recompiles: int | None = None


@dataclass
class Communication:
    bucket_bytes: list[int] | None = None
    gradient_bytes: int | None = None
    effective_gbit_s: float | None = None
    predicted_tx_bytes: int | None = None
    observed_tx_bytes: int | None = None
    observed_rx_bytes: int | None = None


@dataclass
class Collective:
    op: str
    bytes: int
    time_us: float
    algbw_gb_s: float
    busbw_gb_s: float | None
    wrong: int
    launches_us: list[float]


@dataclass
class CollectiveFit:
    op: str
    latency_us: float
    busbw_gb_s: float | None


@dataclass(kw_only=True)
class Result:
    schema_version: int = SCHEMA_VERSION
    status: Status
    error: Error | None = None
    name: str  # the job's folder within its sweep
    overrides: dict[str, str]
    command: str = ""  # the command line that reproduces this job
    config: dict[str, Any]
    revision: Revision | None = None
    source_hashes: dict[str, str] = field(default_factory=dict)  # when it was first launched
    environment: Environment | None = None
    model: ModelFacts = field(default_factory=ModelFacts)
    launches: list[Launch] = field(default_factory=list)
    sequential: bool = False  # whether repeats=auto ever decided how many launches it has
    step_ms: Timing | None = None
    device_ms: Timing | None = None
    slow_step: SlowStep | None = None
    phases_ms: Phases = field(default_factory=Phases)
    throughput: Throughput = field(default_factory=Throughput)
    memory: Memory = field(default_factory=Memory)
    out_of_memory: OutOfMemory | None = None
    fixes: list[Remedy] = field(default_factory=list)  # after running out; the cheapest is first
    fix_notes: list[str] = field(default_factory=list)  # how to read them, or why there are none
    energy: Energy = field(default_factory=Energy)
    experts: Experts | None = None
    compile: Compile = field(default_factory=Compile)
    communication: Communication = field(default_factory=Communication)
    collectives: list[Collective] = field(default_factory=list)
    collective_fits: list[CollectiveFit] = field(default_factory=list)
    pipeline: PipelinePlan | None = None
    changes: list[ScriptChange] = field(default_factory=list)
    verification: Verification | None = None
    diagnosis: Diagnosis | None = None
    tuned_defaults: list[str] = field(default_factory=list)  # the keys that stock=true turns off
    notes: list[str] = field(default_factory=list)  # how to read the figures; nothing is wrong
    warnings: list[str] = field(default_factory=list)
    warning_kinds: list[str] = field(default_factory=list)  # one per warning

    @property
    def job(self) -> Job:
        """`config` as a typed Job."""
        return msgspec.convert(self.config, Job)

    def with_config(self, changes: Mapping[str, Any]) -> Self:
        """A copy whose config shows values that were only chosen at launch."""
        return replace(self, config=asdict(updated(self.job, changes)))

    def with_warnings(self, warnings: Iterable[JobWarning]) -> Self:
        """A copy with these warnings added. Each message is kept once."""
        kinds = dict(zip(self.warnings, self.warning_kinds, strict=True))
        kinds |= {warning.message: warning.kind for warning in warnings}
        return replace(self, warnings=list(kinds), warning_kinds=list(kinds.values()))

    @property
    def launches_done(self) -> int:
        return len(self.collectives[0].launches_us if self.collectives else self.launches)

    @property
    def has_failed(self) -> bool:
        return self.status not in (*OPEN, *FINISHED)
