"""Verifying a Workload.step, which may update weights several times within one step.

One process cannot play all replicas of such a step. So each rank runs it again on a plain copy of
the model, whose gradients are averaged one by one. As in engine.verify, the copy then updates its
weights with the job's gradients.
"""

from collections import deque
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from expbench.config.schema import Job
from expbench.measure.optimizers import parameters_of
from expbench.models.batches import replica_seed
from expbench.models.dropout import turn_off_dropout
from expbench.models.workload import Workload
from expbench.train.engine import precision
from expbench.train.engine.build import build_step, build_workload, seed_all
from expbench.train.engine.optimizer import build_optimizers
from expbench.train.engine.step import OwnStep, run_own_step
from expbench.train.parallel.gradients import after_each_gradient, average_gradient
from expbench.train.parallel.materialize import materialize
from expbench.train.parallel.mesh import build_mesh, gather_objects
from expbench.train.parallel.parameters import full_tensor
from expbench.train.verification.reference import HalfPrecisionWatcher
from expbench.train.verification.tolerances import Errors, norm, relative_error, share, tolerances


class OwnStepComparison:
    def __init__(self, workload: Workload, job: Job, device: torch.device) -> None:
        self._job, self._mesh = job, build_mesh(job.dims, device)
        self._tolerances = tolerances(job, precision.compute_dtype(job, workload.module))
        self.errors = Errors(self._tolerances)
        self.step, _ = build_step(workload, job, self._mesh)

        self._copy = copy = build_workload(job)
        turn_off_dropout(copy.module)
        materialize(copy, device, job.train.seed)
        self._weights = dict(copy.module.named_parameters())
        self._initial = {name: weight.detach().clone() for name, weight in self._weights.items()}
        trained = [weight for weight in self._weights.values() if weight.requires_grad]
        for weight in filter(Tensor.is_floating_point, self._weights.values()):
            after_each_gradient(weight, partial(average_gradient, None))
        self._optimizers = build_optimizers(copy, trained, job)

        self._updates = deque[dict[str, Tensor]]()  # the job's gradients at each optimizer step
        self._gradient_errors: dict[str, float] = {}
        for ours, theirs in zip(self._optimizers, self.step.optimizers, strict=True):
            theirs.register_step_pre_hook(self._keep_gradients)
            ours.register_step_pre_hook(self._compare_gradients)
        self._update_watcher = HalfPrecisionWatcher(self._optimizers)

    def take_step(self, number: int) -> None:
        step, job, seed = self.step, self._job, replica_seed(self._job, self._mesh.batch_index)
        assert isinstance(step, OwnStep)
        (batch,), (on_host,) = step.next_batch(), step.batches.on_host()
        plain_batch = precision.place(on_host, self._mesh.device, precision.storage_dtype(job))
        seed_all(seed + number)
        with precision.attention_backend(job):
            losses = step.train_on(batch)
        seed_all(seed + number)
        expected = run_own_step(self._copy, plain_batch, self._optimizers, job)

        pairs = zip(map(float, losses), map(float, expected), strict=True)
        error = sum(share(abs(found - right), max(abs(right), 1.0)) for found, right in pairs)
        self.errors.add_loss(number, max(gather_objects(error)))
        self.errors.add_gradients(number, gather_objects(self._gradient_errors), noise={})
        if self._update_watcher.saw_half_precision:
            self.errors.allow_half_precision_updates()
        self.errors.add_weights(number, gather_objects(self._weight_errors()))
        self._gradient_errors = {}

    def _keep_gradients(self, optimizer: Optimizer, *_: object) -> None:
        own = set(parameters_of([optimizer]))
        self._updates.append(
            {
                name: full_tensor(parameter.grad).clone()
                for name, parameter in self.step.model.named_parameters()
                if parameter in own and parameter.grad is not None
            }
        )

    def _compare_gradients(self, optimizer: Optimizer, *_: object) -> None:
        found, own = (
            self._updates.popleft() if self._updates else {},
            set(parameters_of([optimizer])),
        )
        expected = {
            name: weight.grad.to_dense()
            for name, weight in self._weights.items()
            if weight in own and weight.grad is not None
        }
        floors, errors = self._tolerances.gradient_floors(expected), self._gradient_errors
        for name, right in expected.items():
            gradient = found.get(name, torch.zeros_like(right)).to(right.dtype)
            gradient = gradient if gradient.is_sparse else gradient.reshape(right.shape)
            error = relative_error(gradient.to_dense(), right, floors[name])
            errors[name] = max(error, errors.get(name, 0.0))
            self._weights[name].grad = gradient

    def _weight_errors(self) -> dict[str, float]:
        errors = {}
        for name, parameter in self.step.model.named_parameters():
            if name in self._weights:  # which has only the first name of a tied one
                weight, initial = self._weights[name], self._initial[name]
                found = full_tensor(parameter.detach()).reshape(weight.shape)
                moved = max(norm(weight - initial), self._tolerances.least_movement(initial))
                errors[name] = share(norm(found - weight), moved)
                if self._update_watcher.saw_half_precision:
                    weight.data.copy_(found)
        return errors
