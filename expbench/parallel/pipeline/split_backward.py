"""Keeping every weight's gradient under the zero-bubble schedules, which split backward in two.

torch starts the weights' half from the operators that the inputs' half ran. An output that depends
on no input, such as that of a second tower's first layers, would get no backward at all.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor


def depending_on(output: Tensor, received: Sequence[Tensor]) -> Tensor:
    """The same values, which autograd takes to depend on what the stage received."""
    if not output.requires_grad:
        return output
    return cast(Tensor, _Depend.apply(output, *received))


class _Depend(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: Tensor, *received: Tensor) -> Tensor:
        context.count = len(received)
        return output.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * context.count
