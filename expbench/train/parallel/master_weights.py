"""An fp32 copy of 16-bit weights for the optimizer to update, as in Megatron-LM."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from expbench.compat.collectives import all_gather_single
from expbench.train.parallel.buckets import GroupOf
from expbench.train.parallel.dtypes import at_least_fp32
from expbench.train.parallel.parameters import local_part


class MasterWeights(Optimizer):
    """Updates the master copy with the parameters' fp32 gradients, and rounds it into them.

    With `group_of` it is ZeRO-1: each rank has the master copy and the optimizer's state of an
    equal slice of every parameter, and the updated slices are all-gathered.
    """

    def __init__(
        self,
        parameters: list[nn.Parameter],
        make_optimizer: Callable[[list[Any]], Optimizer],
        group_of: GroupOf | None = None,
    ) -> None:
        super().__init__(parameters, {})
        groups = {parameter: group_of(parameter) for parameter in parameters} if group_of else {}
        self._groups: dict[Tensor, ProcessGroup] = {p: g for p, g in groups.items() if g.size() > 1}
        for parameter in parameters:
            own = self._own_slice(parameter, parameter)
            self.state[parameter]["master"] = own.to(at_least_fp32(own.dtype), copy=True)
        # ZeroRedundancyOptimizer's name for it.
        self.optim = make_optimizer([state["master"] for state in self.state.values()])

    def step(self, closure: Any = None) -> Any:
        for parameter, state in self.state.items():
            if parameter.grad is not None:
                state["master"].grad = self._own_slice(parameter, parameter.grad)
        loss = self.optim.step(closure)

        for parameter, state in self.state.items():
            weight, master = local_part(parameter), state["master"]
            master.grad = None
            if (group := self._groups.get(parameter)) is None:
                weight.copy_(master.view_as(weight))
            elif weight.is_contiguous() and weight.numel() % group.size() == 0:
                own = self._own_slice(parameter, weight).copy_(master)
                all_gather_single(weight.view(-1), own, group)
            else:
                weight.copy_(self.whole_master(parameter, weight.dtype))
        return loss

    def whole_master(self, parameter: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The master copy of this rank's part of a parameter. It may run an all-gather."""
        master, shape = self.state[parameter]["master"].to(dtype), local_part(parameter).shape
        if (group := self._groups.get(parameter)) is None:
            return master.view(shape)
        size = math.ceil(shape.numel() / group.size())
        gathered = master.new_empty(size * group.size())
        padded = nn.functional.pad(master, (0, size - len(master)))
        all_gather_single(gathered, padded, group)
        return gathered[: shape.numel()].view(shape)

    def _own_slice(self, parameter: Tensor, values: Tensor) -> Tensor:
        flat = local_part(values).reshape(-1)
        if (group := self._groups.get(parameter)) is None:
            return flat
        size = math.ceil(len(flat) / group.size())
        return flat[group.rank() * size : (group.rank() + 1) * size]
