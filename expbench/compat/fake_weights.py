"""Modules whose parameters are fake tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from expbench.compat.weightless import FakeTensor


def convert_parameters_in_place(make_like: Callable[[Tensor, Tensor], None]) -> None:
    """Module.to would swap each fake parameter, which fails while anything refers to it.

    An empty tensor is converted instead, and `make_like` gets the parameter and that result.
    """
    apply = nn.Module._apply

    def apply_in_place(module: Any, convert: Any, recurse: bool = True) -> Any:
        everything = module._parameters
        fakes = {name: x for name, x in everything.items() if isinstance(x, FakeTensor)}
        for parameter in fakes.values():
            with torch.no_grad():
                make_like(
                    parameter, convert(torch.empty([0] * parameter.ndim, dtype=parameter.dtype))
                )
        module._parameters = {name: x for name, x in everything.items() if name not in fakes}
        try:
            return apply(module, _keeping_values(convert), recurse)
        finally:
            everything.update(module._parameters)
            module._parameters = everything

    nn.Module._apply = apply_in_place  # type: ignore[method-assign]


def _keeping_values(convert: Any) -> Any:
    """So that buffers stay usable when the model is moved to the meta device."""
    if hasattr(convert, "keeps_values"):
        return convert

    def converted(tensor: Tensor) -> Tensor:
        return tensor.to(moved.dtype) if (moved := convert(tensor)).is_meta else moved

    converted.keeps_values = True  # type: ignore[attr-defined]
    return converted
