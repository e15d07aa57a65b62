"""Tensors inside tuples, lists, dicts and dataclasses."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree


def map_tensors(function: Callable[[Tensor], Any], nested: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        if not tensors_in(leaf):
            return leaf
        parts = map_tensors(function, _parts(leaf))
        if not is_dataclass(leaf):
            return type(leaf)(parts)
        made = copy.copy(leaf)
        for name, part in parts.items():
            object.__setattr__(made, name, part)  # it may be frozen
        return made

    return pytree.tree_map(convert, nested)


def tensors_in(nested: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(nested) if isinstance(leaf, Tensor)]


def leaves_of(nested: Any) -> Iterator[Any]:
    for leaf in pytree.tree_leaves(nested):
        parts = _parts(leaf)
        yield from [leaf] if parts is None else leaves_of(parts)


def _parts(leaf: Any) -> dict[Any, Any] | None:
    """Of a container that pytree takes for a leaf, such as a tokenizer's output."""
    if isinstance(leaf, dict | UserDict):
        return dict(leaf)
    if is_dataclass(leaf) and not isinstance(leaf, type):
        names = [*(field.name for field in fields(leaf)), *getattr(leaf, "__dict__", ())]
        return {name: getattr(leaf, name) for name in names if hasattr(leaf, name)}
    return None
