"""Finding the tensors of a process, with the category and the line of each."""

import gc
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ...compat.autograd import creating_node, is_view, node_number, node_of, saved_tensors
from ...compat.modules import ddp_bucket_bytes, inner_tensors
from ...system.code import is_framework
from ...system.memory import mapped_files
from ..optimizers import optimizer_state, parameters_of
from .graph import nodes_behind, separate_graphs
from .lines import Frames, LineTracer
from .variables import VariableSearch

_ADAM_MOMENTS = 2
_MAX_LISTED, _SMALL_ELEMENTS = 30_000, 16_384


@dataclass
class Block:
    size: int
    category: str
    frames: Frames = ()
    operator: str | None = None  # the name of the node that created or saved it


class Census:
    """A storage counts once. The first category and the first line that it is given are kept."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.blocks: dict[int, Block] = {}  # by address
        self._files: list[tuple[int, int]] = []  # the addresses at which they are mapped
        self._objects: list[Any] = []  # tensors, modules and optimizers
        self._is_crowded = False  # if so, small tensors are only added up

    def take(self, frames: list[FrameType], stack: Frames, lines: LineTracer) -> None:
        """`frames` and `stack` are those of the failure. An exception leaves what was found."""
        self._files = mapped_files() if self._device.type == "cpu" else []
        small_bytes = self._find_objects()
        tensors, modules = self._of_type(Tensor), self._of_type(nn.Module)
        self._label(self._of_type(nn.Parameter), "parameters")
        self._label((x.grad for x in tensors if x.is_leaf and x.requires_grad), "gradients")
        self._label(_tensors_in(optimizer_state(self._of_type(Optimizer))), "optimizer_state")
        self._label((x for module in modules for x in _buffers(module)), "other")
        saved = self._label_graphs(tensors, lines)
        forwards = [n for n, frame in enumerate(frames) if frame.f_code.co_name == "forward"]
        in_forward = frames[: max(forwards, default=-1) + 1]
        self._label((x for frame in in_forward for x in _variables(frame, depth=0)), "temporary")

        # What no operator is known to have created gets the best line that is left.
        search = VariableSearch()
        with suppress(MemoryError):
            search.search(frames, modules)
        for tensor, place in search.found:
            self._label([tensor], "other", place, in_any_category=True)
        for tensor, place, operator in saved:  # such as a mask
            self._label([tensor], "activations", place, operator)
        for frame in takewhile(lambda each: is_framework(each.f_code.co_filename), frames):
            self._label(_variables(frame, depth=2), "temporary", stack)
        for index, frame in reversed(list(enumerate(in_forward))):
            self._label(_variables(frame, depth=0), "temporary", stack[index + 1 :])
        self._label(tensors, "other")
        if small_bytes:
            places = Counter(place for tensor, place in search.found if self._is_small(tensor))
            commonest = max(places, key=places.__getitem__, default=())
            self.blocks[0] = Block(small_bytes, "other", commonest)

    def _label_graphs(
        self, tensors: list[Tensor], lines: LineTracer
    ) -> list[tuple[Tensor, Frames, str]]:
        """Returns what autograd has saved, each with the stack and the name of its node."""
        nodes = nodes_behind(node_of(tensor) for tensor in tensors)
        stacks = lines.stacks_of(nodes)
        saved = [(x, node, is_output) for node in nodes for x, is_output in saved_tensors(node)]
        created = [(x, creating_node(x)) for x in (*tensors, *(each[0] for each in saved))]
        created = [(x, node) for x, node in created if node is not None]
        created += [(x, node) for x, node, is_output in saved if is_output]
        finished = _finished_nodes(nodes, {node for _, node, _ in saved})
        for tensor, node in sorted(created, key=lambda each: node_number(each[1])):
            category = "other" if node in finished else "activations"
            self._label([tensor], category, stacks.get(node, ()), node.name())
        self._label((tensor for tensor, _, _ in saved), "activations")
        return [(tensor, stacks.get(node, ()), node.name()) for tensor, node, _ in saved]

    def bucket_bytes(self) -> int:
        """Those of DDP's buckets that no tensor in Python looks into."""
        total = 0
        for ddp in self._of_type(DistributedDataParallel):
            with suppress(Exception):  # it may have failed in its constructor
                size = sum(ddp_bucket_bytes(ddp))
                if ddp.gradient_as_bucket_view:
                    size -= self._bytes_of(parameter.grad for parameter in ddp.parameters())
                total += max(0, size)
        return total

    def bytes_to_come(self) -> int:
        """The gradients and Adam's state that the step would have gone on to create."""
        total, ddps = 0, self._of_type(DistributedDataParallel)
        has_views = any(vars(ddp).get("gradient_as_bucket_view") for ddp in ddps)
        for optimizer in self._of_type(Optimizer):
            with suppress(AttributeError):  # it may have failed in its constructor
                trained = [x for x in parameters_of([optimizer]) if x.requires_grad]
                if not has_views:
                    total += self._bytes_of(x for x in trained if x.grad is None)
                if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
                    stateless = (x for x in trained if not optimizer.state.get(x))
                    total += _ADAM_MOMENTS * self._bytes_of(stateless)
        return total

    def is_sharded(self) -> bool:
        marks = ("DTensor", "FlatParameter", "FullyShardedDataParallel")
        return any(type(each).__name__ in marks for each in self._objects) or any(
            hasattr(parameter, "ds_numel") for parameter in self._of_type(nn.Parameter)
        )

    def _find_objects(self) -> int:
        """Returns the bytes of the tensors that it leaves out, of which there may be millions."""
        gc.unfreeze()  # frozen objects are not listed
        kinds = (Tensor, nn.Module, Optimizer)
        found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
        self._is_crowded = len(found) > _MAX_LISTED
        self._objects = [each for each in found if not self._is_small(each)]
        small = (x for x in found if self._is_small(x) and x.device == self._device)
        return sum(x.numel() * x.element_size() for x in small if not is_view(x))

    def _is_small(self, value: Any) -> bool:
        return self._is_crowded and type(value) is Tensor and value.numel() < _SMALL_ELEMENTS

    def _of_type(self, kind: type) -> list[Any]:
        # A parameter that is a subclass of Tensor, as a DTensor is, shows only to isinstance.
        return [each for each in self._objects if isinstance(each, kind)]

    def _label(
        self,
        tensors: Iterable[Tensor | None],
        category: str,
        frames: Frames = (),
        operator: str | None = None,
        in_any_category: bool = False,
    ) -> None:
        """A parameter's line is its variable's, and not that of an operator that uses it."""
        for address, size in self._storages(tensors):
            block = self.blocks.setdefault(address, Block(size, category))
            if in_any_category or block.category == category:
                block.frames, block.operator = block.frames or frames, block.operator or operator

    def _bytes_of(self, tensors: Iterable[Tensor | None]) -> int:
        return sum(dict(self._storages(tensors)).values())

    def _storages(self, tensors: Iterable[Tensor | None]) -> Iterator[tuple[int, int]]:
        for tensor in tensors:
            is_fake = type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")
            if tensor is None or is_fake or self._is_small(tensor):
                continue
            with suppress(Exception):  # a sparse tensor, for one, has no storage
                for part in inner_tensors(tensor):
                    storage, device = part.untyped_storage(), part.device
                    if device != self._device or not (address := storage.data_ptr()):
                        continue
                    if storage.nbytes() and not self._is_in_a_file(address):
                        yield address, storage.nbytes()

    def _is_in_a_file(self, address: int) -> bool:
        """A memory-mapped dataset takes no memory that the kernel could not take back."""
        index = bisect_right(self._files, (address, math.inf)) - 1
        return index >= 0 and address < self._files[index][1]


def _finished_nodes(nodes: list[Any], saving: set[Any]) -> set[Any]:
    """Those of earlier steps, whose backward has run. Their outputs are just being kept."""
    earlier = (graph for graph in separate_graphs(nodes) if graph[-1] is not nodes[-1])
    return {node for graph in earlier if saving.isdisjoint(graph) for node in graph}


def _variables(frame: FrameType, depth: int) -> Iterator[Tensor]:
    return _tensors_in(list(frame.f_locals.values()), depth + 1)


def _buffers(module: nn.Module) -> Iterable[Tensor | None]:
    return vars(module).get("_buffers", {}).values()


def _tensors_in(value: object, depth: int = 3) -> Iterator[Tensor]:
    if issubclass(type(value), Tensor):
        yield value  # type: ignore[misc]
    elif depth and type(value) in (list, tuple, dict):
        for item in value.values() if isinstance(value, dict) else value:  # type: ignore[attr-defined]
            yield from _tensors_in(item, depth - 1)
