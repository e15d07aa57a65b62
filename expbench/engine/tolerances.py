"""How far a job may be from the plain process, and the verdict on how far it was."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from expbench.config.schema import Job
from expbench.results.schema import Miss, Verification

ByRank = Sequence[Mapping[str, float]]  # an error for each parameter that each rank holds

# The first fields of Tolerances, from the finest type to the coarsest. TF32 has fp16's digits.
_BY_TYPE = {
    "fp32": (1e-5, 1e-4, 0.3, torch.float32),
    "tf32": (2e-3, 1e-2, 0.01, torch.float16),
    "fp16": (2e-3, 1e-2, 0.01, torch.float16),
    "bf16": (2e-2, 8e-2, 0.01, torch.bfloat16),
}
_PARAMETER = 1e-3  # both sides were given the same gradients, so the type matters little
_WEAK = 0.3  # a dropped all-reduce is off by more


@dataclass(frozen=True)
class Tolerances:
    loss: float
    gradient: float
    # A gradient under this share of the model's typical one is judged against that share instead.
    # Some are zero in theory, as a key's bias is, and so all rounding.
    floor: float
    rounding: torch.dtype
    is_lossy: bool
    parameter: float = _PARAMETER

    def least_movement(self, weight: Tensor) -> float:
        """The movement of which the tolerance is one rounding of the weight."""
        eps = torch.finfo(weight.dtype).eps if weight.is_floating_point() else 0
        return eps * norm(weight) / self.parameter

    def gradient_floors(self, gradients: Mapping[str, Tensor]) -> dict[str, float]:
        squares = sum(norm(gradient) ** 2 for gradient in gradients.values())
        typical = math.sqrt(squares / max(1, sum(g.numel() for g in gradients.values())))
        return {name: self.floor * typical * g.numel() ** 0.5 for name, g in gradients.items()}


def tolerances(job: Job, compute_dtype: str) -> Tolerances:
    options, used = job.parallelism, {"fp32", compute_dtype}
    if options.shards_parameters:
        used |= {str(options.param_dtype), str(options.reduce_dtype)}
    coarsest = [name for name in _BY_TYPE if name in used][-1]
    reduces = options.uses_ddp and (options.comms or options.data == "zero1")
    is_lossy = reduces and options.comm_hook != "none" and job.train.mode != "forward"
    return Tolerances(*_BY_TYPE[coarsest], is_lossy)


class Errors:
    def __init__(self, limits: Tolerances) -> None:
        self._limits = limits
        self._largest: dict[str, float] = {}
        self._steps = 0
        self._excused: tuple[float, float, str] | None = None  # allowance, error, parameter
        self.first_miss: Miss | None = None

    def add_loss(self, step: int, error: float) -> None:
        self._steps = step
        self._judge(step, "loss", None, 0, share(error, 1.0), self._limits.loss)

    def would_miss(self, errors: ByRank) -> bool:
        worst = max(error for held in errors for error in held.values())
        return worst > self._limits.gradient and not self._limits.is_lossy

    def add_gradients(self, step: int, errors: ByRank, noise: Mapping[str, float]) -> None:
        """`noise` is what the plain model's own sensitivity to rounding allows."""
        for rank, held in enumerate(errors):
            for name, error in held.items():
                allowed = math.inf if self._limits.is_lossy else self._limits.gradient
                if allowed < error <= noise.get(name, 0.0) < math.inf:
                    allowed = noise[name]
                    self._excused = max((allowed, error, name), self._excused or (0.0, 0.0, ""))
                self._judge(step, "gradient", name, rank, error, allowed)

    def add_weights(self, step: int, errors: ByRank) -> None:
        for rank, held in enumerate(errors):
            for name, error in held.items():
                self._judge(step, "parameter", name, rank, error, self._limits.parameter)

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

    def warnings(self) -> list[str]:
        if self._limits.is_lossy:
            return [
                f"Compression puts gradients up to {self._largest['gradient']:.2%} off. Check that "
                "your model still converges, or use parallelism.comm_hook=none."
            ]
        if self._excused and self._excused[0] > _WEAK and not self.first_miss:
            _, error, name = self._excused
            mend = "train.precision=fp32"
            if self._limits.rounding == torch.float32:
                mend = "a smaller model or a larger batch"
            return [
                f"Verification is weak here: the gradient of {name} is {error:.0%} off, but "
                f"rounding alone moves the plain model's about as far. Verify with {mend} too."
            ]
        return []

    def _judge(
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
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return torch.linalg.vector_norm(tensor.detach().to(wide)).item()


def share(part: float, of: float) -> float:
    """Never NaN, which would pass every comparison."""
    if part == 0:
        return 0.0
    return part / of if of > 0 and math.isfinite(part) and math.isfinite(of) else math.inf
