"""What optimizers hold."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer


def parameters_of(optimizers: Iterable[Optimizer]) -> list[nn.Parameter]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))


def optimizer_state(optimizers: Iterable[Optimizer]) -> list[Any]:
    """A wrapper, such as a ZeRO optimizer, keeps some or all of this rank's state in `optim`."""
    both = (each for outer in optimizers for each in (outer, vars(outer).get("optim")))
    return [state for optimizer in both for state in getattr(optimizer, "state", {}).values()]
