"""Running an operator on fake tensors once, and making its outputs directly from then on.

FakeTensorMode has a cache of its own, but looking a call up in it costs several times as much.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager


class _Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    view_of: int | None  # the index of the input whose storage it shares


class FakeOutputs:
    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._layouts: dict[Hashable, tuple[type, list[_Layout | None]]] = {}

    def run(
        self, operator: Any, call: Hashable, inputs: Sequence[Tensor], compute: Callable[[], Any]
    ) -> Any:
        """`call` is equal for calls that differ only in their tensors' storages."""
        if cached := self._layouts.get(call):
            container, layouts = cached
            outputs = [layout and self._make(layout, inputs) for layout in layouts]
            return outputs[0] if container is FakeTensor else container(outputs)
        output = compute()
        parts = output if type(output) in (tuple, list) else [output]
        is_functional = operator.namespace == "aten" and not operator._schema.is_mutable
        if is_functional and all(part is None or self._is_ordinary(part) for part in parts):
            layouts = [None if part is None else _layout_of(part, inputs) for part in parts]
            if output is not None and all(map(_is_whole, parts, layouts)):
                self._layouts[call] = type(output), layouts
        return output

    def _is_ordinary(self, output: Any) -> bool:
        if type(output) is not FakeTensor or output.fake_mode is not self._mode:
            return False
        has_flags = output.is_conj() or output.is_neg()
        return output.layout == torch.strided and output.constant is None and not has_flags

    def _make(self, layout: _Layout, inputs: Sequence[Tensor]) -> Tensor:
        with in_kernel_invocation_manager(self._mode):
            meta = torch.empty_strided(
                layout.shape, layout.stride, dtype=layout.dtype, device="meta"
            )
            if layout.view_of is not None:
                storage = inputs[layout.view_of].untyped_storage()
                meta.set_(storage, layout.offset, layout.shape, layout.stride)
        return FakeTensor(self._mode, meta, layout.device)


def _layout_of(output: Tensor, inputs: Sequence[Tensor]) -> _Layout:
    storage = output.untyped_storage()
    shared = (index for index, each in enumerate(inputs) if each.untyped_storage() is storage)
    place = output.shape, output.stride(), int(output.storage_offset())
    return _Layout(*place, output.dtype, output.device, next(shared, None))


def _is_whole(output: Any, layout: _Layout | None) -> bool:
    """False for a part of a storage that no input has, which its layout alone does not describe."""
    if layout is None or layout.view_of is not None:
        return True
    sizes = zip(layout.shape, layout.stride, strict=True)
    elements = 1 + sum((size - 1) * stride for size, stride in sizes)
    return layout.offset == 0 and output.untyped_storage().nbytes() == elements * output.itemsize
