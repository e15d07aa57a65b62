"""The values of a meta or fake tensor that depends on no weight, such as an attention mask.

The operators that made it are recorded as they run, and replayed on CPU only when it is needed.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from expbench.compat.dispatch import named_arguments, tree_leaves, tree_map, written_arguments
from expbench.compat.operators import has_data, without_modes
from expbench.models.nested import tensors_in

_MAX_BYTES = 2**32  # a mask for 65,536 tokens
_READS_NO_VALUES = re.compile(r"(zeros|ones|full|empty)_like$|new_(zeros|ones|full|empty)")


class TooLarge(Exception):
    """The values could be worked out, but they would take too much memory."""


@dataclass(eq=False)
class _Storage:
    bytes: int
    data: Any = None  # the real storage, of a tensor that was given and not computed
    writes: list["_Call"] = field(default_factory=list)


@dataclass(frozen=True)
class _View:
    """Stands for a tensor. Holding the tensor itself would keep its memory from being freed."""

    storage: _Storage
    dtype: torch.dtype
    layout: tuple[Any, Any, Any]  # offset, shape and strides


@dataclass(eq=False)
class _Call:
    number: int
    operator: Any
    arguments: Any  # positional and by keyword
    outputs: list[_View]  # none if it works in place

    def views(self) -> list[_View]:
        return [x for x in tree_leaves(self.arguments) if isinstance(x, _View)] + self.outputs


class Replay:
    def __init__(self) -> None:
        # None stands for a storage whose values are unknown.
        self._storages, self._numbers = WeakKeyDictionary[Any, _Storage | None](), count()

    def note(self, operator: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        """Call this after each operator."""
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return
        if any(x.layout != torch.strided for x in tensors_in((args, kwargs, output))):
            return  # it has no storage
        name = operator.overloadpacket.__name__
        written = tensors_in(
            [(named_arguments(operator, args) | kwargs).get(x) for x in written_arguments(operator)]
        )
        made = [] if written else tensors_in(output)
        if is_like := bool(_READS_NO_VALUES.match(name)):
            args = torch.Size(args[0].shape), args[0].dtype, *args[1:]
        inputs = tensors_in((args, kwargs))
        is_known = (
            operator.namespace == "aten"
            and torch.Tag.nondeterministic_seeded not in operator.tags
            and all(map(self._storage_of, inputs))
            and not any(storage and storage.data for storage in map(self._storage_of, written))
        )
        if not is_known:
            self._storages.update({x.untyped_storage(): None for x in written})
        for tensor in made:  # some operators return an alias without saying so
            storage = tensor.untyped_storage()
            if all(storage is not each.untyped_storage() for each in inputs):
                self._storages[storage] = _Storage(storage.nbytes()) if is_known else None
            else:
                is_known = False
        if is_known:
            arguments = tree_map(
                lambda x: self._view(x) if isinstance(x, Tensor) else x, (args, kwargs)
            )
            function = _like(operator) if is_like else operator
            call = _Call(next(self._numbers), function, arguments, list(map(self._view, made)))
            for tensor in (*written, *made):
                self._view(tensor).storage.writes.append(call)

    def values(self, tensor: Tensor) -> Tensor | None:
        """None if they depend on a weight, or on random numbers."""
        if not self._storage_of(tensor):
            return None
        wanted = self._view(tensor)
        calls = sorted(set(_calls_behind(wanted.storage)), key=lambda call: call.number)
        last_use = {view.storage: call for call in calls for view in call.views()}
        if (largest := max((each.bytes for each in last_use), default=0)) > _MAX_BYTES:
            raise TooLarge(f"working out an attention mask would take {largest / 2**30:.0f} GiB")
        memory: dict[_Storage, Any] = {}

        def real(value: Any) -> Any:
            if isinstance(value, torch.device):
                return torch.device("cpu")
            if not isinstance(value, _View):
                return value
            if (storage := value.storage) not in memory:
                data = storage.data or torch.UntypedStorage(storage.bytes)
                memory[storage] = data.cpu()
            return torch.empty(0, dtype=value.dtype).set_(memory[storage], *value.layout)

        with without_modes():
            for call in calls:
                args, kwargs = tree_map(real, call.arguments)
                results = tensors_in(call.operator(*args, **kwargs))
                for view, result in zip(call.outputs, results, strict=False):
                    real(view).copy_(result)
                for view in call.views():
                    if last_use[view.storage] is call and view.storage is not wanted.storage:
                        memory.pop(view.storage, None)
            return real(wanted)

    def _storage_of(self, tensor: Tensor) -> _Storage | None:
        storage = tensor.untyped_storage()
        if storage not in self._storages and has_data(tensor) and not tensor.requires_grad:
            # Not put in the table, where it would keep its own key alive.
            return _Storage(storage.nbytes(), data=storage)
        return self._storages.get(storage)

    def _view(self, tensor: Tensor) -> _View:
        storage = self._storage_of(tensor)
        assert storage
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return _View(storage, tensor.dtype, layout)


def _calls_behind(storage: _Storage) -> Iterator[_Call]:
    seen, waiting = {storage}, [storage]
    while waiting:
        for call in waiting.pop().writes:
            yield call
            waiting += (others := {view.storage for view in call.views()} - seen)
            seen |= others


def _like(operator: Any) -> Any:
    """The operator, with a shape and a dtype in place of its first tensor."""

    def call(shape: Any, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
        return operator(torch.empty((), dtype=dtype).expand(shape), *args, **kwargs)

    return call
