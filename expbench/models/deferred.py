"""Putting off the allocation of a large tensor until it is used, which a weight never is.

`nn.Parameter(torch.zeros(...))` allocates and fills its tensor before any hook can move it to the
meta device, and one layer's experts may take 30 GB.
"""

import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from expbench.compat.dispatch import tree_leaves
from expbench.compat.operators import without_modes

_MIN_ELEMENTS = 2**22
_FACTORIES = torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn
_SCALINGS = Tensor.mul, Tensor.div  # as in `torch.randn(...) * 0.02`

Allocate = Callable[[], Tensor]


class DeferredTensors(TorchFunctionMode):
    """A large new tensor is on the meta device until its first use, or until the mode ends.

    Making a Parameter of it is no use, so that Parameter stays on the meta device.
    """

    def __init__(self) -> None:
        super().__init__()
        self._waiting: dict[int, tuple[weakref.ref[Tensor], Allocate]] = {}  # by id

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and (shape := _large_shape(args, kwargs)):
            dtype = kwargs.get("dtype") or torch.get_default_dtype()
            return self._defer(shape, dtype, partial(func, shape, dtype=dtype, device="cpu"))
        if self._waiting:
            if func in _SCALINGS and not kwargs and self._is_scaled_by_number(*args):
                _, allocate = self._waiting[id(args[0])]
                return self._defer(args[0].shape, args[0].dtype, lambda: func(allocate(), args[1]))
            for argument in tree_leaves((args, kwargs)):
                self._allocate(id(argument))
        return func(*args, **kwargs)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if error[0] is None:
            for key in list(self._waiting):
                self._allocate(key)

    def _is_scaled_by_number(self, tensor: Tensor, factor: Any) -> bool:
        is_waiting = id(tensor) in self._waiting
        return is_waiting and tensor.is_floating_point() and isinstance(factor, int | float)

    def _defer(self, shape: Any, dtype: torch.dtype, allocate: Allocate) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        key = id(tensor)
        self._waiting[key] = weakref.ref(tensor, lambda _: self._waiting.pop(key, None)), allocate
        return tensor

    def _allocate(self, key: int) -> None:
        if key in self._waiting:
            reference, allocate = self._waiting.pop(key)
            tensor = reference()
            del reference  # torch does not swap a tensor that has a weak reference
            with without_modes():  # an outer mode of this kind would defer it again
                torch.utils.swap_tensors(tensor, allocate())


def _large_shape(args: Any, kwargs: dict[str, Any]) -> tuple[int, ...] | None:
    """None also for a call with other options than a dtype, or for another device than the CPU."""
    shape = args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args
    if not all(type(size) is int for size in shape) or math.prod(shape) < _MIN_ELEMENTS:
        return None
    is_on_cpu = str(kwargs.get("device") or torch.get_default_device()) == "cpu"
    return tuple(shape) if is_on_cpu and kwargs.keys() <= {"dtype", "device"} else None
