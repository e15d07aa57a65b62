"""A weightless copy of the plain model, which can be run again once the real one is sharded."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from expbench.engine.build import placed_batches
from expbench.engine.step import TrainStep
from expbench.models.nested import map_tensors
from expbench.models.workload import call

Answer = TypeVar("Answer")
Forward = Callable[[], Tensor]  # returns the loss of one microbatch


class Skeleton:
    def __init__(self, model: nn.Module) -> None:
        self._model: nn.Module | Exception
        try:
            self._model = _copy(model, lambda p: torch.empty_like(p, device="meta"), Tensor.detach)
        except Exception as error:  # a user's model may hold anything, such as a lock
            self._model = error

    def examine(
        self,
        question: Callable[[nn.Module, Forward], Answer],
        step: TrainStep,
        device: torch.device,
    ) -> Answer:
        if isinstance(self._model, Exception):
            raise self._model
        with torch.compiler.set_stance("force_eager"):
            try:
                return question(*_on(torch.device("meta"), self._model, step))
            except Exception:  # control flow that reads values needs a copy that has some
                return question(*_on(device, self._model, step))


def _on(device: torch.device, skeleton: nn.Module, step: TrainStep) -> tuple[nn.Module, Forward]:
    def move(tensor: Tensor) -> Tensor:
        if tensor.is_meta and device.type != "meta":
            blank = torch.zeros_like(tensor, device=device)
            return blank.uniform_(0, 0.02) if blank.is_floating_point() else blank
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    model = _copy(skeleton, move, move)
    batch = placed_batches(step.workload, step.job, 0, torch.device("cpu"))[0]
    inputs, targets = map_tensors(move, batch)
    return model, lambda: step.workload.loss_of(call(model, inputs), targets)


def _copy(
    model: nn.Module, parameter: Callable[[Tensor], Tensor], buffer: Callable[[Tensor], Tensor]
) -> nn.Module:
    stand_ins: dict[int, Any] = {id(tensor): buffer(tensor) for tensor in model.buffers()}
    for tensor in model.parameters():
        stand_ins[id(tensor)] = nn.Parameter(parameter(tensor), tensor.requires_grad)
    return copy.deepcopy(model, stand_ins)
