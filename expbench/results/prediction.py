"""What `expbench predict` gives for a job. None of it was measured."""

from dataclasses import dataclass, field
from typing import Literal

BREAKDOWN = ("matmul", "attention", "memory_bound", "optimizer", "communication", "bubble", "host")


@dataclass(kw_only=True)
class Remedy:
    """A change to a job that does not fit, which trains on the same global batch."""

    overrides: list[str]  # to add to the job's command
    edits: list[str] = field(default_factory=list)  # to make in a script, where no key can
    fits: bool  # with a margin for the prediction's error; if false, it only comes near
    peak_bytes: int
    needed_bytes: int  # the least in which it would run, with the allocator's overhead
    capacity_bytes: int
    time_ratio: float  # its step time over the job's
    rank_ratio: float = 1.0  # its number of ranks over the job's

    @property
    def cost_ratio(self) -> float:
        """Its GPU hours over the job's."""
        return self.time_ratio * self.rank_ratio


@dataclass(kw_only=True)
class Prediction:
    """docs/prediction.md describes every field. Figures are None unless the status is `ok`."""

    overrides: dict[str, str]
    status: Literal["ok", "skipped", "unmodelled"]
    error: str | None = None
    is_predicted: Literal[True] = True
    hardware: str
    model: str = ""
    description: str = ""
    world_size: int | None = None
    step_ms: float | None = None
    step_ms_range: tuple[float, float] | None = None
    breakdown_ms: dict[str, float] | None = None
    peak_bytes: int | None = None
    peak_by_category: dict[str, int] | None = None
    reserved_bytes: int | None = None
    needed_bytes: int | None = None
    capacity_bytes: int | None = None
    fits: bool | None = None
    fixes: list[Remedy] = field(default_factory=list)  # if it does not fit; the cheapest is first
    fix_notes: list[str] = field(default_factory=list)  # how to read them, or why there are none
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    flops_per_step: int | None = None
    mfu: float | None = None
    days: float | None = None
    gpu_hours: float | None = None
    cost: float | None = None
    anchor_scale: float | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def speed(self) -> float:
        return self.tokens_per_s or self.samples_per_s or 0.0

    @property
    def speed_per_rank(self) -> float:
        return self.speed / (self.world_size or 1)


@dataclass(frozen=True)
class Traits:
    """Facts read from a built model. The defaults apply if the model cannot be built."""

    blocks: int = 0
    experts: int = 0  # in each layer
    gradient_bytes: int = 2**40
    reads_tokens: bool = False
    mixes_samples: bool = False  # in a BatchNorm or a contrastive loss
    has_indexed_dataset: bool = False
    has_own_step: bool = False
