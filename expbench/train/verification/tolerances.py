"""Tolerances for a job's difference from the reference, and the verdict on the errors found."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from expbench.config.schema import Job
from expbench.config.warnings import JobWarning
from expbench.results.facts import Miss, Verification
from expbench.results.warnings import lossy_gradients, weak_verification
from expbench.train.parallel.dtypes import at_least_fp32

ByRank = Sequence[Mapping[str, float]]  # an error for each parameter that each rank holds

# The first four fields of Tolerances, from the most precise dtype to the least. TF32 has as many
# mantissa bits as fp16.
_BY_DTYPE = {
    "fp32": (1e-5, 1e-4, 0.3, torch.float32),
    "tf32": (2e-3, 1e-2, 0.01, torch.float16),
    "fp16": (2e-3, 1e-2, 0.01, torch.float16),
    "bf16": (2e-2, 8e-2, 0.01, torch.bfloat16),
    "float8": (2e-2, 0.25, 0.01, torch.float8_e4m3fn),  # gradients are cast to two mantissa bits
}
_PARAMETER_TOLERANCE = (
    1e-3  # the job and the reference apply the same gradients, so the dtype matters little
)
_WEAK_TOLERANCE = 0.3  # a wider tolerance than this could hide a missing all-reduce


@dataclass(frozen=True)
class Tolerances:
    loss: float
    gradient: float
    # A gradient smaller than this fraction of the model's typical gradient has its error measured
    # against that fraction instead. Some, such as the key bias's, are zero in theory and consist
    # only of rounding error.
    floor: float
    rounding: torch.dtype
    is_lossy: bool
    is_offloaded: bool
    parameter: float = _PARAMETER_TOLERANCE

    def least_movement(self, weight: Tensor, updates: int = 1) -> float:
        """The size of update at which the tolerance equals the weight's rounding error.

        An offloaded optimizer runs on the CPU, which rounds each update otherwise than a GPU.
        """
        eps = torch.finfo(weight.dtype).eps if weight.is_floating_point() else 0
        return (updates if self.is_offloaded else 1) * eps * norm(weight) / self.parameter

    def gradient_floors(self, gradients: Mapping[str, Tensor]) -> dict[str, float]:
        squares = sum(norm(gradient) ** 2 for gradient in gradients.values())
        typical = math.sqrt(squares / max(1, sum(g.numel() for g in gradients.values())))
        return {name: self.floor * typical * g.numel() ** 0.5 for name, g in gradients.items()}


def tolerances(job: Job, compute_dtype: str, routes: bool = False) -> Tolerances:
    """`routes` says that the model has a mixture of experts."""
    options, used = job.parallelism, {"fp32", compute_dtype}
    if job.device == "cuda" and job.train.convolutions_use_tf32:
        used.add("tf32")
    if options.shards_parameters:
        used |= {str(options.param_dtype), str(options.reduce_dtype)}
    coarsest = [name for name in _BY_DTYPE if name in used][-1]
    reduces = options.uses_ddp and not options.skips_collectives
    is_lossy = reduces and options.comm_hook != "none" and job.train.mode != "forward"
    limits = Tolerances(*_BY_DTYPE[coarsest], is_lossy, options.offload)
    if routes and limits.rounding == torch.float16:
        # It sends so few tokens to another expert that a trial at its own rounding may send none.
        return replace(limits, rounding=torch.bfloat16)
    return limits


class Errors:
    def __init__(self, limits: Tolerances) -> None:
        self._limits = limits
        self._largest: dict[str, float] = {}
        self._steps = 0
        self._most_relaxed: tuple[float, float, str] | None = None  # tolerance, error, parameter
        self.first_miss: Miss | None = None

    def add_loss(self, step: int, error: float) -> None:
        self._steps = step
        self._check(step, "loss", None, 0, share(error, 1.0), self._limits.loss)

    def would_miss(self, errors: ByRank) -> bool:
        worst = max(error for rank_errors in errors for error in rank_errors.values())
        return worst > self._limits.gradient and not self._limits.is_lossy

    def add_gradients(self, step: int, errors: ByRank, noise: Mapping[str, float]) -> None:
        """Records gradient errors. `noise` is the error that rounding explains in the reference."""
        for rank, rank_errors in enumerate(errors):
            for name, error in rank_errors.items():
                allowed = math.inf if self._limits.is_lossy else self._limits.gradient
                if allowed < error <= noise.get(name, 0.0) < math.inf:
                    allowed = noise[name]
                    self._most_relaxed = max(
                        (allowed, error, name), self._most_relaxed or (0.0, 0.0, "")
                    )
                self._check(step, "gradient", name, rank, error, allowed)

    def add_weights(self, step: int, errors: ByRank) -> None:
        for rank, rank_errors in enumerate(errors):
            for name, error in rank_errors.items():
                self._check(step, "parameter", name, rank, error, self._limits.parameter)

    def allow_half_precision_updates(self) -> None:
        """For an optimizer such as Muon, whose bf16 matmuls round differently once sharded."""
        self._limits = replace(self._limits, parameter=_BY_DTYPE["bf16"][1])

    def verdict(self) -> Verification:
        limits = self._limits
        largest = {kind: error for kind, error in self._largest.items() if error < math.inf}
        return Verification(
            passed=False if self.first_miss else None if limits.is_lossy else True,
            steps=self._steps,
            max_loss_error=largest.get("loss"),
            max_grad_error=largest.get("gradient"),
            max_parameter_error=largest.get("parameter"),
            loss_tolerance=limits.loss,
            grad_tolerance=limits.gradient,
            parameter_tolerance=limits.parameter,
            first_miss=self.first_miss,
        )

    def warnings(self) -> list[JobWarning]:
        if self._limits.is_lossy:
            return [lossy_gradients(self._largest["gradient"])]
        if self._most_relaxed and self._most_relaxed[0] > _WEAK_TOLERANCE and not self.first_miss:
            _, error, name = self._most_relaxed
            return [weak_verification(name, error, is_fp32=self._limits.rounding == torch.float32)]
        return []

    def _check(
        self,
        step: int,
        quantity: Literal["loss", "gradient", "parameter"],
        parameter: str | None,
        rank: int,
        error: float,
        allowed: float,
    ) -> None:
        self._largest[quantity] = max(error, self._largest.get(quantity, 0.0))
        if (error > allowed or error == math.inf) and self.first_miss is None:
            found = error if error < math.inf else None
            limit = allowed if allowed < math.inf else self._limits.gradient
            self.first_miss = Miss(step, quantity, parameter, rank, found, limit)


def relative_error(found: Tensor, expected: Tensor, floor: float) -> float:
    return share(norm(found - expected), max(norm(expected), floor))


def norm(tensor: Tensor) -> float:
    wide = at_least_fp32(tensor.dtype)
    return torch.linalg.vector_norm(tensor.detach().to(wide)).item()


def share(part: float, of: float) -> float:
    """Returns `part / of`, but infinity instead of NaN, which would pass every tolerance check."""
    if part == 0:
        return 0.0
    return part / of if of > 0 and math.isfinite(part) and math.isfinite(of) else math.inf
