"""Recording only one of many like blocks, so that a deep model is as quick as a shallow one."""

import re
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from expbench.compat.dispatch import is_in_backward
from expbench.models.nested import leaves_of, map_tensors, tensors_in
from expbench.prediction.events import Segment

_INDEX = re.compile(r"(layer|block)_?(idx|id|index|number)$")
# Their blocks depend only on their own attributes and arguments. Other code may read anything, such
# as a global counter, and only running each of its blocks shows what they do.
_KNOWN_CODE = ("torch.nn.", "expbench.", "transformers.", "peft.")
_PLAIN = (bool, int, float, str, type(None))


class BlocksDiffer(Exception):
    """Blocks that look alike were not called alike, so that each has to be recorded."""


class _UnknownIndex:
    """Stands for the index of a block that stands for others. Any use of it raises."""

    def _refuse(self, *_: object) -> NoReturn:
        raise BlocksDiffer

    __bool__ = __eq__ = __hash__ = __str__ = _refuse  # arithmetic raises a TypeError


class Repeats:
    """Empties each block that is like an earlier one, so that it passes its input on.

    A list's first and last blocks are kept, because what comes before and after them differs.
    """

    def __init__(self, model: nn.Module, blocks: Sequence[str], checkpointed: Collection[str]):
        self.templates: dict[str, str] = {}  # the recorded block for each emptied one
        self._calls: dict[str, Hashable] = {}
        self._outputs: dict[str, Any] = {}
        self._latest: Any = bool  # a weak reference to the output of the block before

        if not all(map(_is_known_code, model.modules())):
            return
        first: dict[Hashable, str] = {}
        for before, name, after in zip(blocks, blocks[1:], blocks[2:], strict=False):
            if len({each.rpartition(".")[0] for each in (before, name, after)}) == 1:
                kind = name.rpartition(".")[0], name in checkpointed
                template = first.setdefault((kind, _structure(model.get_submodule(name))), name)
                self.templates |= {name: template} if template != name else {}
        for name in set(self.templates.values()):
            _hide_indices(model.get_submodule(name))
        for name in self.templates:
            self._empty(name, model.get_submodule(name))

    def watch(self, model: nn.Module, blocks: Sequence[str]) -> None:
        """Checks that every emptied block is called as its template was, on the latest output."""
        if self.templates:
            for name in blocks:
                block = model.get_submodule(name)
                block.register_forward_pre_hook(partial(self._before, name), with_kwargs=True)
                block.register_forward_hook(partial(self._after, name))

    def restore(self, segments: Sequence[Segment]) -> list[Segment]:
        recorded = {segment.name: segment for segment in segments}
        if not recorded.keys() >= self.templates.keys():
            raise BlocksDiffer
        return [
            _renamed(recorded[self.templates[segment.name]], segment.name)
            if segment.name in self.templates
            else segment
            for segment in segments
        ]

    def _empty(self, name: str, block: nn.Module) -> None:
        def forward(*args: Any, **kwargs: Any) -> Any:
            hidden = tensors_in((args, kwargs))[0]
            return map_tensors(
                lambda like: hidden if like.numel() > 1 else hidden.new_empty(like.shape),
                self._outputs[self.templates[name]],
            )

        for part, _ in [*block.named_children(), *block.named_parameters(recurse=False)]:
            delattr(block, part)
        block.forward = forward

    def _before(self, name: str, block: nn.Module, args: Any, kwargs: Any) -> None:
        template = self.templates.get(name, name)
        if template not in self.templates.values():
            return
        call = tuple(map(_structure, leaves_of((args, kwargs))))
        follows = self._latest() is tensors_in((args, kwargs))[0] and not is_in_backward()
        if not follows or name in self._calls or self._calls.get(template, call) != call:
            raise BlocksDiffer
        self._calls[name] = call

    def _after(self, name: str, block: nn.Module, args: Any, output: Any) -> None:
        hidden, *others = tensors_in(output)
        self._latest = weakref.ref(hidden)
        if name in self.templates.values():
            if any(each.numel() > 1 for each in others) or hidden.numel() == 1:
                raise BlocksDiffer
            self._outputs[name] = map_tensors(_without_storage, output)


def _is_known_code(module: nn.Module) -> bool:
    forward = module.forward  # a library may have replaced the method
    definitions = type(module), forward.func if isinstance(forward, partial) else forward
    return all(str(getattr(x, "__module__", "")).startswith(_KNOWN_CODE) for x in definitions)


def _without_storage(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, device="meta")


def _structure(value: Any) -> Any:
    """Equal for two values only if they would behave alike. An unknown object equals itself."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.requires_grad
    if isinstance(value, nn.Module):
        state = {name: each for name, each in vars(value).items() if not _is_index(name, each)}
        if type(value).__module__.startswith("peft."):
            state.pop("kwargs", None)  # of its constructor, which have the layer's name
        return type(value), _structure(state)
    if isinstance(value, Mapping):
        return tuple((key, _structure(each)) for key, each in value.items())
    return tuple(map(_structure, value)) if isinstance(value, list | tuple | set) else id(value)


def _is_index(name: str, value: Any) -> bool:
    return type(value) is int and bool(_INDEX.search(name))


def _hide_indices(block: nn.Module) -> None:
    """A block whose forward depends on its own index then raises, and so is not taken as alike."""
    for module in block.modules():
        for name in [name for name, value in vars(module).items() if _is_index(name, value)]:
            setattr(module, name, _UnknownIndex())


def _renamed(template: Segment, name: str) -> Segment:
    prefix = f"{template.name}."
    parameters = [
        replace(each, name=name + each.name.removeprefix(template.name))
        if each.name.startswith(prefix)
        else each
        for each in template.parameters
    ]
    return replace(template, name=name, parameters=parameters)
