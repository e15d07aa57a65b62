"""A rank's part of each sequence, with its positions and its share of the loss."""

from collections.abc import Mapping
from dataclasses import replace
from inspect import Parameter, signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from expbench.config.errors import Conflict
from expbench.config.mesh import round_up
from expbench.models.batches import Batch
from expbench.models.counts import Counts
from expbench.models.language import IGNORE_INDEX
from expbench.models.nested import map_tensors, tensors_in
from expbench.models.sources import BatchSource, Loaded
from expbench.models.workload import Workload, call
from expbench.train.parallel.parameters import full_tensor

_POSITION_ARGUMENTS = ("position_ids", "positions")


class _Targets(NamedTuple):
    own: Any
    weight: Tensor | None  # makes the ranks' mean losses average to the mean over all targets


def own_chunks(rank: int, ranks: int) -> tuple[int, int]:
    """An early and a late one of 2 x `ranks` chunks, so that causal attention is balanced.

    torch's ring attention expects this order.
    """
    return rank, 2 * ranks - 1 - rank


def position_argument(model: nn.Module) -> str:
    arguments = signature(model.forward).parameters
    if name := next((name for name in _POSITION_ARGUMENTS if name in arguments), None):
        return name
    raise Conflict(
        "Under parallelism.cp a rank holds scattered positions, and the model cannot be told "
        "which: give its forward an argument position_ids, of shape (batch, sequence)."
    )


def with_weighted_loss(workload: Workload) -> Workload:
    """A workload whose loss also takes the targets of `SplitSequences`."""

    def loss(output: Any, targets: Any) -> Tensor:
        if not isinstance(targets, _Targets):  # FLOPs are counted on a whole batch
            return workload.loss_of(output, targets)
        own = full_tensor(workload.loss_of(output, targets.own))
        if targets.weight is None:
            return own
        return torch.where(targets.weight > 0, own * targets.weight, 0)  # a mean of none is NaN

    return replace(workload, loss=loss)


class SplitSequences(BatchSource):
    """Splits dimension 1 of every tensor that has the length of the first input."""

    def __init__(self, whole: BatchSource, model: nn.Module, mesh: DeviceMesh) -> None:
        self._whole, self._ranks = whole, mesh.size()
        self._chunks = own_chunks(mesh.get_local_rank(), self._ranks)
        self._signature, self._position_argument = (
            signature(model.forward),
            position_argument(model),
        )
        self._latest: tuple[list[Batch], list[Batch]] = [], []
        self.sample_shapes, self.workers = whole.sample_shapes, whole.workers
        self.prefetched_steps = whole.prefetched_steps

    def next_batch(self) -> list[Batch]:
        return self._split(self._whole.next_batch())

    def peek(self) -> list[Batch]:
        return self._split(self._whole.peek())

    def resident(self) -> list[Batch]:
        return [*self._whole.resident(), *self._latest[1]]

    def on_host(self) -> list[Batch]:
        return self._whole.on_host()

    def examples(self) -> list[tuple[Batch, float]]:
        return self._whole.examples()

    @property
    def largest(self) -> Loaded | None:
        return self._whole.largest

    def train_next_on(self, microbatch: Loaded) -> None:
        self._whole.train_next_on(microbatch)

    def take_counts(self) -> Counts:
        return self._whole.take_counts()

    def _split(self, microbatches: list[Batch]) -> list[Batch]:
        if microbatches is not self._latest[0]:  # a fixed batch is split once
            self._latest = microbatches, list(map(self._own_part, microbatches))
        return self._latest[1]

    def _own_part(self, batch: Batch) -> Batch:
        inputs = self._by_name(batch.inputs)
        first = next((tensor for tensor in tensors_in(inputs) if tensor.ndim > 1), None)
        if first is None:
            raise Conflict("parallelism.cp needs an input of shape (batch, sequence, ...).")
        samples, length = first.shape[:2]
        self._check(inputs, batch.targets, length)
        if inputs.get(self._position_argument) is None:
            positions = torch.arange(length, device=first.device).expand(samples, -1)
            inputs[self._position_argument] = positions

        def own(tensor: Tensor) -> Tensor:
            if tensor.shape[1:2] != (length,):
                return tensor
            chunks = tensor.detach().chunk(2 * self._ranks, 1)
            return torch.cat([chunks[n] for n in self._chunks], 1)

        targets, weight = map_tensors(own, batch.targets), None
        if isinstance(targets, Tensor) and not targets.is_floating_point():
            ours, everyones = ((x != IGNORE_INDEX).sum() for x in (targets, batch.targets))
            weight = self._ranks * ours / everyones
        return Batch(map_tensors(own, inputs), _Targets(targets, weight))

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for name, value in call(self._signature.bind_partial, inputs).arguments.items():
            is_keywords = self._signature.parameters[name].kind is Parameter.VAR_KEYWORD
            named |= value if is_keywords else {name: value}
        return named

    def _check(self, inputs: Mapping[str, Any], targets: Any, length: int) -> None:
        if length % (chunks := 2 * self._ranks):
            raise Conflict(
                f"Sequence length {length} does not divide into the {chunks} chunks of "
                f"parallelism.cp={self._ranks}: pad it to {round_up(length, chunks)}."
            )
        if any(tensor.shape[1:2] != (length,) for tensor in tensors_in(targets)):
            raise Conflict("parallelism.cp needs a target for each position: use parallelism.cp=1.")
        if inputs.get("labels") is not None:
            raise Conflict(
                "The model would shift its labels after parallelism.cp has split them: make them "
                "the Workload's targets, already shifted, and give it a loss."
            )
        if (mask := inputs.get("attention_mask")) is not None and not mask.all():
            raise Conflict("parallelism.cp cannot apply an attention_mask: leave it out.")
