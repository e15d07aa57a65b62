"""The plain process that a job is verified against: eager, in fp32, and with no collective."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from expbench.config.keys import updated
from expbench.config.schema import Job
from expbench.engine import precision
from expbench.engine.build import build_workload, placed_batches, seed_all
from expbench.engine.optimizer import build_optimizer
from expbench.models.batches import replica_seed
from expbench.models.workload import call
from expbench.parallel.materialize import materialize
from expbench.parallel.parameters import call_with

_LEAST_NUDGE = 1e-5  # well above fp32's rounding, so that it flips any ReLU that rounding could


class Reference:
    def __init__(self, job: Job, device: torch.device) -> None:
        stored_as = precision.storage_dtype(job)
        self._job = job = updated(job, {"train.precision": "fp32", "train.tf32": False})
        self._device = device
        self._workload = workload = build_workload(job)
        turn_off_dropout(workload.module)
        materialize(workload, device, job.train.seed)
        if isinstance(workload.loss, nn.Module):
            workload.loss.to(device)
        replicas = range(job.data_parallel_ranks)
        self._batches = [placed_batches(workload, job, replica, device) for replica in replicas]

        plain = dict(workload.module.named_parameters())
        self._dtypes = {name: parameter.dtype for name, parameter in plain.items()}
        # Kept in the job's type, in which a small update may round to nothing.
        self.weights = {
            name: nn.Parameter(parameter.detach().to(stored_as), parameter.requires_grad)
            for name, parameter in plain.items()
        }
        trained = [weight for weight in self.weights.values() if weight.requires_grad]
        self._optimizer = build_optimizer(workload, trained, job.train)

    def evaluate(
        self, step: int, rounding: torch.dtype | None = None, scale: float = 1.0
    ) -> tuple[float, dict[str, Tensor]]:
        """The mean loss over every replica's microbatches, and its gradients.

        With `rounding`, it is disturbed about as much as arithmetic in that type would.
        """
        job, model = self._job, self._workload.module
        weights = {
            name: _nudged(weight.detach().to(self._dtypes[name]), rounding).requires_grad_(
                weight.requires_grad
            )
            for name, weight in self.weights.items()
        }
        losses: list[float] = []

        def run() -> None:
            for replica, batches in enumerate(self._batches):
                seed_all(replica_seed(job, replica) + step)
                for inputs, targets in batches:
                    is_half = rounding in (torch.float16, torch.bfloat16)
                    with torch.autocast(self._device.type, rounding, enabled=is_half):
                        loss = self._workload.loss_of(call(model, inputs), targets)
                    losses.append(loss.item())
                    if job.train.mode != "forward":
                        (loss * (scale / job.microbatches)).backward()

        precision.set_tf32(job)
        call_with(model, weights, run)
        divisor = scale * len(self._batches)
        gradients = {
            name: w.grad.div_(divisor) for name, w in weights.items() if w.grad is not None
        }
        return fmean(losses), gradients

    def update(self, gradients: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.grad = gradients[name].to(weight.dtype) if name in gradients else None
        if self._optimizer:
            if self._job.train.clip_norm:
                nn.utils.clip_grad_norm_(self.weights.values(), self._job.train.clip_norm)
            self._optimizer.step()


def turn_off_dropout(model: nn.Module) -> None:
    """For the rest of the process, too: some models write their rate into the call."""
    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"):
        setattr(F, name, _unchanged)
    for module in model.modules():
        is_dropout = any(word in type(module).__name__ for word in ("Drop", "StochasticDepth"))
        for name, value in vars(module).items():
            if isinstance(value, float) and (
                "drop" in name.lower() or (is_dropout and name == "p")
            ):
                setattr(module, name, 0.0)


def _unchanged(input: Tensor, *_: Any, **__: Any) -> Tensor:
    return input


def _nudged(weight: Tensor, rounding: torch.dtype | None) -> Tensor:
    if rounding is None or not weight.is_floating_point():
        return weight
    size = max(_LEAST_NUDGE, torch.finfo(rounding).eps / 2)
    return weight * torch.empty_like(weight).uniform_(1 - size, 1 + size)
