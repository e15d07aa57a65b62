"""The nodes of autograd's graph, and the tensors that they have saved. It imports only torch."""

from collections.abc import Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

import torch
from torch import Tensor

_SAVED = "_raw_saved_"
_saved_names: dict[type, list[str]] = {}

# Each thread numbers its nodes in the order in which forward creates them.
next_node_number = torch._C._autograd._get_sequence_nr


def node_number(node: Any) -> int:
    return node._sequence_nr()


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def node_of(tensor: Tensor) -> Any:
    with suppress(RuntimeError):  # a view whose base was changed in place, where that is forbidden
        return tensor.grad_fn
    return None


def creating_node(tensor: Tensor) -> Any:
    """For a view, the node of the tensor that it looks into."""
    return node_of(tensor if tensor._base is None else tensor._base)


def saved_tensors(node: Any) -> Iterator[tuple[Tensor, bool]]:
    """Each with whether it is the node's output. No hook runs, since one might recompute."""
    if (names := _saved_names.get(type(node))) is None:
        names = _saved_names[type(node)] = [x for x in dir(type(node)) if x.startswith(_SAVED)]
    for name in names:
        with suppress(RuntimeError):  # backward has freed it
            saved = getattr(node, name)
            for each in saved if isinstance(saved, tuple) else [saved]:
                if isinstance(data := _saved_data(each), Tensor):
                    yield data, name.startswith((f"{_SAVED}result", f"{_SAVED}output"))


def _saved_data(saved: Any) -> object:
    if hasattr(type(saved), "data"):
        return saved.data
    # Older releases show it only to a new pack hook, which they refuse if it has one.
    packed: list[Tensor] = []

    def pack(tensor: Tensor) -> Tensor:
        packed.append(tensor)
        return tensor

    with suppress(RuntimeError):
        saved.register_hooks(pack, lambda tensor: tensor)
    return packed[0] if packed else None


def enters_compiled_code(code: CodeType) -> bool:
    """Whether this is the wrapper in which Dynamo takes over Python's frames."""
    return "callback" in code.co_freevars and code.co_filename.endswith("_dynamo/eval_frame.py")
