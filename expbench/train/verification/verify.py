"""Training a job alongside a single-process reference, and comparing the two at every step.

The reference runs on rank 0. Once a step's gradients have been compared, it updates its weights
with the job's gradients rather than its own. Otherwise Adam and ReLUs would amplify rounding errors
until no tolerance could distinguish them from a bug.
"""

from collections.abc import Callable, Iterator, Mapping
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from expbench.config.schema import Job
from expbench.launch.heartbeat import Heartbeat
from expbench.measure.loop import MAX_SCALER_RETRIES
from expbench.models.batches import replica_seed
from expbench.models.dropout import turn_off_dropout
from expbench.models.finding_experts import expert_modules
from expbench.models.workload import Workload
from expbench.results.records import VerifyRecord
from expbench.train.engine import precision
from expbench.train.engine.build import build_step, build_workload, seed_all
from expbench.train.parallel.dtypes import at_least_fp32
from expbench.train.parallel.master_weights import MasterWeights
from expbench.train.parallel.mesh import build_mesh, gather_objects
from expbench.train.parallel.parameters import aliases, full_tensor, local_part, shaped_like
from expbench.train.verification.own_step import OwnStepComparison
from expbench.train.verification.reference import Reference
from expbench.train.verification.tolerances import Errors, norm, relative_error, share, tolerances

STEPS = 6
_NOISE_MARGIN = 4  # a multiple of the error that rounding causes in the reference's gradient


class _ParameterInfo(NamedTuple):
    """One parameter of the unsharded model."""

    name: str
    aliases: list[str]
    meta: Tensor  # holds only the shape and dtype


def verify(job: Job, device: torch.device, heartbeat: Heartbeat) -> VerifyRecord:
    workload = build_workload(job)
    turn_off_dropout(workload.module)
    comparison: OwnStepComparison | _Comparison = (
        OwnStepComparison if workload.step else _Comparison
    )(workload, job, device)
    for number in range(1, STEPS + 1):
        heartbeat.beat()
        comparison.take_step(number)
        if comparison.errors.first_miss:
            break
    errors, pipeline = comparison.errors, comparison.step.model.pipeline
    return VerifyRecord(errors.verdict(), pipeline.plan if pipeline else None, errors.warnings())


class _Comparison:
    def __init__(self, workload: Workload, job: Job, device: torch.device) -> None:
        self._job, self._device, self._mesh = job, device, build_mesh(job.dims, device)
        self._infos = []
        for names in aliases(workload.module):
            meta = torch.empty_like(workload.module.get_parameter(names[0]), device="meta")
            if job.has_master_copy:
                meta = meta.to(at_least_fp32(meta.dtype))
            self._infos.append(_ParameterInfo(names[0], names, meta))
        dtype = precision.compute_dtype(job, workload.module)
        self._tolerances = tolerances(job, dtype, routes=bool(expert_modules(workload.module)))
        self.errors = Errors(self._tolerances)
        self.step, _ = build_step(workload, job, self._mesh)
        self._reference: Any = Reference(job, device) if dist.get_rank() == 0 else None
        self._names_by_rank = gather_objects(
            {name for name, _ in self.step.model.named_parameters()}
        )
        self._initial = self._copy_weights()

    def take_step(self, number: int) -> None:
        losses, scale = self._backpropagate(number)
        loss, gradients, loaded = None, {}, None
        if self.step.workload.dataset is not None:  # loading again could give other samples
            by_replica = dict(gather_objects((self._mesh.batch_index, self.step.batches.on_host())))
            loaded = [by_replica[replica] for replica in sorted(by_replica)]
        if self._reference:
            self._reference.start_step(loaded)
            loss, gradients = self._reference.evaluate(number)
        loss = _from_rank_0(loss)
        job_loss = fmean(value for values in gather_objects(losses) for value in values)
        self.errors.add_loss(number, abs(job_loss - loss) / max(abs(loss), 1.0))
        if self._job.train.mode != "forward":
            job_gradients = self._compare_gradients(number, gradients, scale)
            if self._job.train.mode == "full":
                self._update(number, job_gradients)

    def _update(self, number: int, gradients: Mapping[str, Tensor]) -> None:
        self.step.update()
        if self._reference:
            self._reference.update(gradients)
        rounds = _from_rank_0(self._reference and self._reference.update_watcher.saw_half_precision)
        if rounds:
            self.errors.allow_half_precision_updates()
        self._compare_weights(number)
        if rounds:  # so that the next loss and gradients are still held to their own tolerances
            self._copy_weights()

    def _copy_weights(self) -> dict[str, Tensor]:
        """Gives the reference the job's weights, and returns them on rank 0."""
        copied = {}
        for info, copies in self._job_tensors(self._weight):
            weight = self._broadcast_from_owner(info, copies)
            if self._reference:
                self._reference.weights[info.name].data.copy_(weight)
                copied[info.name] = weight
        return copied

    def _backpropagate(self, number: int) -> tuple[list[float], float]:
        """Runs forward and backward, retrying until the loss scale no longer overflows."""
        seed_all(replica_seed(self._job, self._mesh.batch_index) - number)  # for augmentation
        step, microbatches = self.step, self.step.batches.next_batch()
        precision.set_tf32(self._job)
        for retries in range(MAX_SCALER_RETRIES, -1, -1):
            seed_all(replica_seed(self._job, self._mesh.batch_index) + number)
            with precision.attention_backend(self._job):
                losses = [loss.item() for loss in step.backpropagate(microbatches)]
            parts = (local_part(p.grad).to_dense() for p in step.parameters if p.grad is not None)
            is_finite = all(part.isfinite().all() for part in parts)
            if not (retries and step.scaler.is_enabled()) or all(gather_objects(is_finite)):
                break
            step.update()
        return losses, step.scaler.get_scale()

    def _compare_gradients(
        self, number: int, expected: Mapping[str, Tensor], scale: float
    ) -> dict[str, Tensor]:
        """Records the gradient errors, and returns the job's gradients on rank 0."""
        floors = _from_rank_0(self._tolerances.gradient_floors(expected))
        errors, job_gradients = {}, {}
        for info, copies in self._job_tensors(lambda parameter: parameter.grad):
            copies = [copy / scale for copy in copies]
            reference = self._broadcast(info, expected.get(info.name), 0, upcast=True)
            if copies:
                floor = floors.get(info.name, 0.0)
                errors[info.name] = max(relative_error(c, reference, floor) for c in copies)
            gradient = self._broadcast_from_owner(info, copies)
            if info.name in expected:
                job_gradients[info.name] = gradient

        by_rank, noise = gather_objects(errors), dict[str, float]()
        if self._reference and self.errors.would_miss(by_rank):
            for sign in (1, -1):
                _, rounded = self._reference.evaluate(
                    number, self._tolerances.rounding, scale, sign
                )
                for name, gradient in expected.items():
                    error = relative_error(rounded[name], gradient, floors[name])
                    noise[name] = max(_NOISE_MARGIN * error, noise.get(name, 0.0))
        self.errors.add_gradients(number, by_rank, _from_rank_0(noise))
        return job_gradients

    def _compare_weights(self, number: int) -> None:
        weights, errors = self._reference.weights if self._reference else {}, {}
        # Errors are relative to how far a weight has moved or, if it has barely moved, to its
        # rounding error.
        scales = _from_rank_0(
            {
                name: max(
                    norm(weights[name] - initial),
                    self._tolerances.least_movement(initial, number),
                )
                for name, initial in self._initial.items()
            }
        )
        for info, copies in self._job_tensors(self._weight):
            reference = self._broadcast(info, weights.get(info.name), 0)
            if copies:
                error = max(share(norm(copy - reference), scales[info.name]) for copy in copies)
                errors[info.name] = error
        self.errors.add_weights(number, gather_objects(errors))

    def _weight(self, parameter: nn.Parameter) -> Tensor:
        """The weight that the optimizer updates."""
        if not self._job.has_master_copy:
            return parameter
        for optimizer in self.step.optimizers:
            if isinstance(optimizer, MasterWeights) and parameter in optimizer.state:
                master = optimizer.whole_master(parameter)
                # If the weight in use is not its rounded master, that shows as an error.
                stale = local_part(parameter) - master.to(parameter.dtype)
                return shaped_like(parameter, master + stale)
        return parameter.to(at_least_fp32(parameter.dtype))

    def _job_tensors(
        self, read: Callable[[nn.Parameter], Tensor | None]
    ) -> Iterator[tuple[_ParameterInfo, list[Tensor]]]:
        """For each parameter that any rank holds, yields this rank's copies of it, unsharded."""
        with self.step.model.gathered():
            named = list(self.step.model.named_parameters())
            for info in self._infos:
                if any(names.intersection(info.aliases) for names in self._names_by_rank):
                    parameters = {p: None for name, p in named if name in info.aliases}
                    yield info, [self._unsharded(info, read(p)) for p in parameters]

    def _unsharded(self, info: _ParameterInfo, tensor: Tensor | None) -> Tensor:
        if tensor is None:
            return torch.zeros_like(info.meta, device=self._device)
        return full_tensor(tensor.detach()).to_dense().reshape(info.meta.shape).to(self._device)

    def _broadcast_from_owner(self, info: _ParameterInfo, copies: list[Tensor]) -> Tensor:
        owner = next(
            n for n, names in enumerate(self._names_by_rank) if names.intersection(info.aliases)
        )
        return self._broadcast(info, copies[0] if copies else None, owner)

    def _broadcast(
        self, info: _ParameterInfo, tensor: Tensor | None, source: int, upcast: bool = False
    ) -> Tensor:
        dtype = at_least_fp32(info.meta.dtype) if upcast else info.meta.dtype
        buffer = torch.zeros(info.meta.shape, dtype=dtype, device=self._device)
        if dist.get_rank() == source and tensor is not None:
            buffer.copy_(tensor.detach())
        dist.broadcast(buffer, source)
        return buffer


def _from_rank_0(value: Any) -> Any:
    objects = [value]
    dist.broadcast_object_list(objects, 0)
    return objects[0]
