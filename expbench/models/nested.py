"""Tensors inside tuples, lists, dicts and dataclasses."""

from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree


def map_tensors(function: Callable[[Tensor], Any], nested: Any) -> Any:
    return pytree.tree_map_only(Tensor, function, nested)


def tensors_in(nested: Any) -> list[Tensor]:
    tensors = []
    for leaf in pytree.tree_leaves(nested):
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
        elif is_dataclass(leaf) and hasattr(leaf, "__dict__") and not isinstance(leaf, type):
            tensors.extend(tensors_in(vars(leaf)))
    return tensors
