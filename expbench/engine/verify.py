"""Training a job beside one plain process, and comparing the two at every step.

The plain process runs on rank 0. Once a step's gradients have been compared, it updates its weights
with the job's gradients rather than its own. Otherwise Adam and ReLUs would blow rounding up until
no tolerance could tell it from a fault.
"""

from collections.abc import Callable, Iterator, Mapping
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from expbench.config.schema import Job
from expbench.engine import precision
from expbench.engine.build import build_step, build_workload, seed_all
from expbench.engine.compile import Compilation
from expbench.engine.loop import MAX_SCALER_RETRIES
from expbench.engine.pulse import Pulse
from expbench.engine.reference import Reference, turn_off_dropout
from expbench.engine.tolerances import Errors, norm, relative_error, share, tolerances
from expbench.models.batches import replica_seed
from expbench.parallel.mesh import build_mesh
from expbench.parallel.parameters import aliases, local_part, whole
from expbench.results.samples import VerifyRecord

STEPS = 6
_NOISE_MARGIN = 4  # times what rounding does to the plain model's own gradient

Value = TypeVar("Value")


class _Slot(NamedTuple):
    """One parameter of the plain model."""

    name: str
    aliases: list[str]
    blank: Tensor  # its shape and type, on meta


def verify(job: Job, device: torch.device, pulse: Pulse) -> VerifyRecord:
    comparison = _Comparison(job, device)
    comparison.copy_weights()
    for number in range(1, STEPS + 1):
        pulse.beat()
        comparison.take_step(number)
        if comparison.errors.first_miss:
            break
    errors, pipeline = comparison.errors, comparison.step.model.pipeline
    return VerifyRecord(errors.verdict(), pipeline.plan if pipeline else None, errors.warnings())


class _Comparison:
    def __init__(self, job: Job, device: torch.device) -> None:
        self._job, self._device, self._mesh = job, device, build_mesh(job, device)
        workload = build_workload(job)
        turn_off_dropout(workload.module)
        self._slots = [
            _Slot(
                names[0],
                names,
                torch.empty_like(workload.module.get_parameter(names[0]), device="meta"),
            )
            for names in aliases(workload.module)
        ]
        self._tolerances = tolerances(job, precision.compute_dtype(job, workload.module))
        self.errors = Errors(self._tolerances)
        self.step, _ = build_step(workload, job, self._mesh, Compilation(job), None)
        self._reference: Any = Reference(job, device) if dist.get_rank() == 0 else None
        self._initial: dict[str, Tensor] = {}
        self._held = _from_all({name for name, _ in self.step.model.named_parameters()})

    def copy_weights(self) -> None:
        for slot, copies in self._job_tensors(lambda parameter: parameter):
            weight = self._from_holder(slot, copies)
            if self._reference:
                self._reference.weights[slot.name].data.copy_(weight)
                self._initial[slot.name] = weight

    def take_step(self, number: int) -> None:
        losses, scale = self._backpropagate(number)
        loss, gradients = self._reference.evaluate(number) if self._reference else (None, {})
        loss = _from_first(loss)
        job_loss = fmean(value for values in _from_all(losses) for value in values)
        self.errors.add_loss(number, abs(job_loss - loss) / max(abs(loss), 1.0))
        if self._job.train.mode != "forward":
            adopted = self._compare_gradients(number, gradients, scale)
            if self._job.train.mode == "full":
                self.step.update()
                if self._reference:
                    self._reference.update(adopted)
                self._compare_weights(number)

    def _backpropagate(self, number: int) -> tuple[list[float], float]:
        """Again, while the gradient scaler is still looking for a scale that does not overflow."""
        step = self.step
        precision.set_tf32(self._job)
        for retries in range(MAX_SCALER_RETRIES, -1, -1):
            seed_all(replica_seed(self._job, self._mesh.replica) + number)
            with precision.attention_backend(self._job):
                losses = [loss.item() for loss in step.backpropagate()]
            parts = (local_part(p.grad) for p in step.parameters if p.grad is not None)
            is_finite = all(part.isfinite().all() for part in parts)
            if not (retries and step.scaler.is_enabled()) or all(_from_all(is_finite)):
                break
            step.update()
        return losses, step.scaler.get_scale()

    def _compare_gradients(
        self, number: int, expected: Mapping[str, Tensor], scale: float
    ) -> dict[str, Tensor]:
        """Returns, on rank 0, the job's gradients."""
        floors = _from_first(self._tolerances.gradient_floors(expected))
        errors, adopted = {}, {}
        for slot, copies in self._job_tensors(lambda parameter: parameter.grad):
            copies = [copy / scale for copy in copies]
            theirs = self._broadcast(slot, expected.get(slot.name), 0, widened=True)
            if copies:
                floor = floors.get(slot.name, 0.0)
                errors[slot.name] = max(relative_error(c, theirs, floor) for c in copies)
            gradient = self._from_holder(slot, copies)
            if slot.name in expected:
                adopted[slot.name] = gradient

        by_rank, noise = _from_all(errors), {}
        if self._reference and self.errors.would_miss(by_rank):
            _, rounded = self._reference.evaluate(number, self._tolerances.rounding, scale)
            noise = {
                name: _NOISE_MARGIN * relative_error(rounded[name], gradient, floors[name])
                for name, gradient in expected.items()
            }
        self.errors.add_gradients(number, by_rank, _from_first(noise))
        return adopted

    def _compare_weights(self, number: int) -> None:
        weights, errors = self._reference.weights if self._reference else {}, {}
        # Against how far a weight has moved; or, if it barely has, against its own rounding.
        scales = _from_first(
            {
                name: max(
                    norm(weights[name] - initial),
                    self._tolerances.least_movement(initial),
                )
                for name, initial in self._initial.items()
            }
        )
        for slot, copies in self._job_tensors(lambda parameter: parameter):
            theirs = self._broadcast(slot, weights.get(slot.name), 0)
            if copies:
                gap = max(share(norm(copy - theirs), scales[slot.name]) for copy in copies)
                errors[slot.name] = gap
        self.errors.add_weights(number, _from_all(errors))

    def _job_tensors(
        self, read: Callable[[nn.Parameter], Tensor | None]
    ) -> Iterator[tuple[_Slot, list[Tensor]]]:
        """For each parameter that some rank holds, this rank's copies of it, made whole."""
        with self.step.model.gathered():
            every = list(self.step.model.named_parameters())
            for slot in self._slots:
                if any(names.intersection(slot.aliases) for names in self._held):
                    parameters = {p: None for name, p in every if name in slot.aliases}
                    yield slot, [self._made_whole(slot, read(p)) for p in parameters]

    def _made_whole(self, slot: _Slot, tensor: Tensor | None) -> Tensor:
        if tensor is None:
            return torch.zeros_like(slot.blank, device=self._device)
        return whole(tensor.detach()).reshape(slot.blank.shape)

    def _from_holder(self, slot: _Slot, copies: list[Tensor]) -> Tensor:
        holder = next(n for n, names in enumerate(self._held) if names.intersection(slot.aliases))
        return self._broadcast(slot, copies[0] if copies else None, holder)

    def _broadcast(
        self, slot: _Slot, tensor: Tensor | None, source: int, widened: bool = False
    ) -> Tensor:
        dtype = (
            torch.promote_types(slot.blank.dtype, torch.float32) if widened else slot.blank.dtype
        )
        shared = torch.zeros(slot.blank.shape, dtype=dtype, device=self._device)
        if dist.get_rank() == source and tensor is not None:
            shared.copy_(tensor.detach())
        dist.broadcast(shared, source)
        return shared


def _from_all(value: Value) -> list[Value]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _from_first(value: Any) -> Any:
    box = [value]
    dist.broadcast_object_list(box, 0)
    return box[0]
