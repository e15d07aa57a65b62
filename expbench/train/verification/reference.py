"""The reference that a job is verified against: one process, eager, fp32, without collectives."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from expbench.compat.dispatch import OperatorObserver
from expbench.config.keys import updated
from expbench.config.schema import Job
from expbench.models.batches import Batch, replica_seed
from expbench.models.dropout import turn_off_dropout
from expbench.models.nested import map_tensors
from expbench.models.workload import call
from expbench.train.engine import precision
from expbench.train.engine.build import build_batches, build_workload, seed_all
from expbench.train.engine.optimizer import build_optimizers
from expbench.train.parallel.materialize import materialize
from expbench.train.parallel.parameters import call_with

# Well above fp32 rounding error, so that it flips any ReLU or routing that rounding could flip.
_MIN_PERTURBATION = 1e-5
_EXACT = {
    "train.precision": "fp32",
    "train.tf32": False,
    "train.cudnn_tf32": False,
    "train.master_weights": False,
    "train.loss_chunks": 1,
}


class _State(NamedTuple):
    """What a forward may change in a model. Each replica has its own."""

    buffers: dict[str, Tensor]
    attributes: dict[nn.Module, dict[str, Any]]  # such as a counter of steps

    @classmethod
    def of(cls, model: nn.Module) -> "_State":
        attributes = {
            module: {k: v for k, v in vars(module).items() if isinstance(v, int | float | Tensor)}
            for module in model.modules()
        }
        return cls({name: each.detach() for name, each in model.named_buffers()}, attributes)


class Reference:
    def __init__(self, job: Job, device: torch.device) -> None:
        self._rounded_to = precision.storage_dtype(job) if job.has_master_copy else None
        stored_as = torch.float32 if job.has_master_copy else precision.storage_dtype(job)
        self._broadcasts_buffers = job.wraps_in_ddp
        self._job = job = updated(job, _EXACT)
        self._device = device
        self._workload = workload = build_workload(job)
        turn_off_dropout(workload.module)
        materialize(workload, device, job.train.seed)
        if isinstance(workload.loss, nn.Module):
            workload.loss.to(device)
        replicas = range(job.dims.batch if workload.dataset is None else 0)
        self._sources = [build_batches(workload, job, replica, device) for replica in replicas]

        # The module's own parameters, since a workload's optimizer may be built from the module.
        self.weights = dict(workload.module.named_parameters())
        self._dtypes = {name: weight.dtype for name, weight in self.weights.items()}
        for weight in self.weights.values():  # in the job's dtype a small update may round to zero
            if not (job.model.lora.rank and weight.requires_grad):  # adapters stay in fp32
                weight.data = weight.data.to(stored_as)
        trained = [weight for weight in self.weights.values() if weight.requires_grad]
        self._optimizers = build_optimizers(workload, trained, job)
        self.update_watcher = HalfPrecisionWatcher(self._optimizers)
        self._batches: list[list[Batch]] = []
        self._sparse: set[str] = set()
        self._states = self._next_states = [_State.of(workload.module)] * job.dims.batch

    def start_step(self, loaded: Sequence[list[Batch]] | None) -> None:
        """Takes the next global batch. A dataset's is the one that the job's replicas `loaded`."""
        own = [source.next_batch() for source in self._sources]
        self._batches = precision.place(loaded, self._device, None) if loaded else own
        self._states = states = self._next_states
        if self._broadcasts_buffers:  # the first replica's, as DDP does
            self._states = [_State(states[0].buffers, state.attributes) for state in states]

    def evaluate(
        self, step: int, rounding: torch.dtype | None = None, scale: float = 1.0, sign: int = 1
    ) -> tuple[float, dict[str, Tensor]]:
        """The mean loss over every replica's microbatches, and its gradients.

        With `rounding`, they are perturbed by about the rounding error of that dtype. A value that
        is next to a threshold crosses it with one `sign` or with the other.
        """
        seed_all(step)
        job, model = self._job, self._workload.module
        weights = {
            name: _perturbed(self._as_used(name), rounding, sign).requires_grad_(
                weight.requires_grad
            )
            for name, weight in self.weights.items()
        }
        losses: list[float] = []

        def run(replica: int) -> _State:
            for module, attributes in self._states[replica].attributes.items():
                vars(module).update(attributes)
            seed_all(replica_seed(job, replica) + step)
            for inputs, targets in self._batches[replica]:
                is_half = rounding in (torch.float16, torch.bfloat16)
                with torch.autocast(self._device.type, rounding, enabled=is_half):
                    loss = self._workload.loss_of(call(model, inputs), targets)
                losses.append(loss.item())
                if job.train.mode != "forward":
                    (loss * (scale / job.microbatches)).backward()
            return _State.of(model)

        precision.set_tf32(job)
        after = [
            call_with(model, weights | map_tensors(Tensor.clone, buffers), partial(run, replica))
            for replica, (buffers, _) in enumerate(self._states)
        ]
        if rounding is None:
            self._next_states = after
        gradients = {name: w.grad for name, w in weights.items() if w.grad is not None}
        self._sparse |= {name for name, gradient in gradients.items() if gradient.is_sparse}
        divisor = scale * len(self._batches)
        return fmean(losses), {name: g.to_dense().div_(divisor) for name, g in gradients.items()}

    def _as_used(self, name: str) -> Tensor:
        """Forward uses master weights only after they have been rounded."""
        weight = self.weights[name].detach()
        if weight.is_floating_point():
            weight = weight.to(self._rounded_to)
        return weight.to(self._dtypes[name])

    def update(self, gradients: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.grad = gradients[name].to(weight.dtype) if name in gradients else None
            if weight.grad is not None and name in self._sparse:
                weight.grad = weight.grad.to_sparse(1)
        if self._optimizers and self._job.train.clip_norm:
            nn.utils.clip_grad_norm_(self.weights.values(), self._job.train.clip_norm)
        for optimizer in self._optimizers:
            optimizer.step()


class HalfPrecisionWatcher:
    """Sees whether any of these optimizers multiplies matrices in 16 bits."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.saw_half_precision = False
        watching = ExitStack()

        def start(*_: object) -> None:
            watching.enter_context(OperatorObserver(self._add))

        for optimizer in optimizers:
            optimizer.register_step_pre_hook(start)
            optimizer.register_step_post_hook(lambda *_: watching.close())

    def _add(self, operator: Any, args: Any, kwargs: Any, output: Any) -> None:
        self.saw_half_precision |= str(operator).endswith("mm") and output.element_size() == 2


def _perturbed(weight: Tensor, rounding: torch.dtype | None, sign: int) -> Tensor:
    if rounding is None or not weight.is_floating_point():
        return weight
    size = max(_MIN_PERTURBATION, torch.finfo(rounding).eps / 2)
    return weight * (1 + sign * torch.empty_like(weight).uniform_(-size, size))
