"""The parts of result.json that ranks fill in. Their Python may lack what the schema imports."""

from dataclasses import dataclass
from typing import Literal


@dataclass
class ModelFacts:
    parameters: int | None = None
    flops_per_step: int | None = None
    tokens_per_sample: int | None = None
    compute_dtype: str | None = None
    input_shapes: list[list[int]] | None = None
    causal_flops_per_step: int | None = None  # with causal attention counted by half
    hardware_flops_per_step: int | None = None  # with recomputation
    sample_shapes: list[list[int]] | None = None  # without the batch; empty if they vary
    loader_workers: int | None = None  # on each rank; None without a DataLoader
    active_parameters: int | None = None  # those that one token uses, in a mixture of experts
    step_inputs: str | None = None  # a digest of a script's input shapes, unless they vary
    loss_couples_samples: bool | None = None  # whether microbatches change it; `tune` checks
    trained_parameters: int | None = None  # None unless some are frozen


@dataclass
class SlowStep:
    """A slow step that recurs."""

    every: float  # in steps; an average unless it is regular
    is_regular: bool
    step_ms: float
    usual_step_ms: float
    share_of_time: float  # its extra time, as a share of the timed window


@dataclass
class MemoryTimeline:
    """Memory use over one step. Each category has a byte count for each entry of `time_ms`."""

    time_ms: list[float]
    bytes: dict[str, list[int]]


@dataclass
class PipelinePlan:
    """How the model was split into stages.

    Times are for one microbatch, measured segment by segment before the model was split.
    """

    cuts: list[str]  # the split points: where each stage after the first begins
    cut_bytes: list[int]
    transfer_ms: list[float]
    stage_parameters: list[int]
    stage_ms: list[float]
    forward_ms: list[float]
    backward_ms: list[float]
    predicted_bubble: float | None = None
    measured_bubble: float | None = None


Quantity = Literal["batch", "loss", "gradient", "parameter"]


@dataclass
class Miss:
    step: int  # counted from 1
    quantity: Quantity
    parameter: str | None
    rank: int
    error: float | None  # None if it is not finite
    tolerance: float


@dataclass
class Verification:
    """Relative errors against the reference run. None means not compared, or not finite."""

    passed: bool | None  # None if gradients are compressed: errors are then only reported
    steps: int
    max_loss_error: float | None
    max_grad_error: float | None
    max_parameter_error: float | None
    loss_tolerance: float
    grad_tolerance: float
    parameter_tolerance: float
    first_miss: Miss | None


@dataclass
class ScriptChange:
    """What became of a key that was set on a script."""

    key: str
    value: str
    # With `already`, the untouched script has that value. `no_effect` was applied in vain.
    state: Literal["applied", "already", "cannot_act", "no_effect"]
    reason: str | None = None
    # How and where the user would make the change. A framework's option has no file.
    edit: str | None = None
    file: str | None = None
    line: int | None = None
    code: str | None = None  # that line, as it was

    @property
    def override(self) -> str:
        return f"{self.key}={self.value}"
