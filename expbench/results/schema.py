"""result.json. What was not measured is None, never 0. docs/results.md describes every field."""

from dataclasses import dataclass, field
from typing import Any, Literal

from expbench.results.diagnosis import Diagnosis

SCHEMA_VERSION = 1

Status = Literal[
    "pending", "running", "ok", "failed", "oom", "timeout", "cancelled", "mismatch", "skipped"
]
OPEN: tuple[Status, ...] = ("pending", "running")
FINISHED: tuple[Status, ...] = ("ok", "skipped")  # what resume leaves alone


@dataclass
class Error:
    rank: int | None
    message: str
    stacks: list[str | None] | None = None  # of a hang: by rank; None where one did not answer


@dataclass
class Node:
    name: str  # as the cluster knows it
    hostname: str
    ranks: list[int]
    threads: int
    cpus: int
    ranks_on_cpus: int  # more than its own, where nodes share a machine
    devices: list[str]
    interface: str
    address: str
    versions: dict[str, str]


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


@dataclass
class ModelFacts:
    parameters: int | None = None
    flops_per_step: int | None = None
    tokens_per_sample: int | None = None
    compute_dtype: str | None = None
    input_shapes: list[list[int]] | None = None


@dataclass
class Launch:
    started_at: float
    pids: list[int]
    step_ms: list[float]
    device_ms: list[float] | None
    losses: list[float | None]  # None stands for a loss that was not finite
    compile_s: float | None


@dataclass
class Timing:
    median: float
    mean: float
    std: float | None
    min: float
    p90: float
    p99: float
    ci95: tuple[float, float] | None


@dataclass
class Phases:
    zero_grad: float | None = None
    forward: float | None = None
    backward: float | None = None
    waiting: float | None = None  # in a pipeline, for another stage
    optimizer: float | None = None


@dataclass
class Throughput:
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    mfu: float | None = None
    peak_tflops: float | None = None


@dataclass
class MemoryTimeline:
    """One step. Each category has its bytes at each of the times."""

    time_ms: list[float]
    bytes: dict[str, list[int]]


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


@dataclass
class PipelinePlan:
    """Times are for one microbatch, measured piece by piece before the model was cut."""

    cuts: list[str]  # what starts each stage after the first
    cut_bytes: list[int]
    transfer_ms: list[float]
    stage_parameters: list[int]
    stage_ms: list[float]
    forward_ms: list[float]
    backward_ms: list[float]
    predicted_bubble: float | None = None
    measured_bubble: float | None = None


@dataclass
class Miss:
    step: int  # from 1
    quantity: Literal["loss", "gradient", "parameter"]
    parameter: str | None
    rank: int
    error: float | None  # None if it is not finite
    tolerance: float


@dataclass
class Verification:
    """Errors are relative. One that is None was not compared, or is not finite."""

    passed: bool | None  # None if gradients are compressed, and so reported rather than judged
    steps: int
    max_loss_error: float | None
    max_grad_error: float | None
    max_parameter_error: float | None
    loss_tolerance: float
    grad_tolerance: float
    parameter_tolerance: float
    first_miss: Miss | None


@dataclass(kw_only=True)
class Result:
    schema_version: int = SCHEMA_VERSION
    status: Status
    error: Error | None = None
    name: str  # the job's folder within its sweep
    overrides: dict[str, str]
    command: str = ""  # runs it again
    config: dict[str, Any]
    environment: Environment | None = None
    model: ModelFacts = field(default_factory=ModelFacts)
    launches: list[Launch] = field(default_factory=list)
    step_ms: Timing | None = None
    device_ms: Timing | None = None
    phases_ms: Phases = field(default_factory=Phases)
    throughput: Throughput = field(default_factory=Throughput)
    memory: Memory = field(default_factory=Memory)
    compile: Compile = field(default_factory=Compile)
    communication: Communication = field(default_factory=Communication)
    collectives: list[Collective] = field(default_factory=list)
    collective_fits: list[CollectiveFit] = field(default_factory=list)
    pipeline: PipelinePlan | None = None
    verification: Verification | None = None
    diagnosis: Diagnosis | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def launches_done(self) -> int:
        return len(self.collectives[0].launches_us if self.collectives else self.launches)

    @property
    def has_failed(self) -> bool:
        return self.status not in (*OPEN, *FINISHED)
