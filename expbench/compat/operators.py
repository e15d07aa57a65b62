"""Private state around operators: their definitions, their modes and their autograd nodes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from expbench.compat.autograd import next_node_number

ITEM = torch.ops.aten._local_scalar_dense.default  # what Tensor.item and bool call


def has_data(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def is_under_vmap(tensor: Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


@contextmanager
def without_modes() -> Iterator[None]:
    """For computing something of our own in the middle of a step that is being watched."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


@contextmanager
def during_backward(mode: TorchFunctionMode) -> Iterator[None]:
    """Keeps `mode` on in backward. A function mode is otherwise off inside a call it intercepts."""
    run = torch.autograd._engine_run_backward

    def run_in_mode(*args: Any, **kwargs: Any) -> Any:
        with mode:
            return run(*args, **kwargs)

    with mock.patch.object(torch.autograd, "_engine_run_backward", run_in_mode):
        yield


def is_in_custom_function() -> bool:
    """In the forward of an autograd.Function, which also turns forward-mode gradients off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def nodes_since(first: int, outputs: Iterable[Tensor]) -> set[Any]:
    """The autograd nodes behind the outputs that forward has made since the number `first`."""
    found, waiting, end = set(), [tensor.grad_fn for tensor in outputs], next_node_number()
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in found and first <= node._sequence_nr() < end:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


@contextmanager
def without_redefining_operators() -> Iterator[None]:
    """Defining a custom_op again frees the first definition, and calling that corrupts memory."""
    from torch._library import custom_ops  # late, because a command's torch may lack it

    original = custom_ops.get_library_allowing_overwrite

    def get_library(namespace: str, name: str) -> Any:
        if f"{namespace}::{name}" in custom_ops.OPDEF_TO_LIB:
            raise RuntimeError(
                f"The factory is called again for its inputs, and would redefine {namespace}::"
                f"{name}: define that operator outside the function."
            )
        return original(namespace, name)

    with mock.patch.object(custom_ops, "get_library_allowing_overwrite", get_library):
        yield
