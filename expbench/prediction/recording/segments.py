"""Sorting a step's events into segments: the blocks, and the layers outside of them."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Literal

from torch import nn

from expbench.compat.autograd import next_node_number
from expbench.compat.dispatch import is_in_backward
from expbench.compat.modules import inner_tensors
from expbench.compat.operators import is_in_custom_function
from expbench.compat.weightless import running_node_number
from expbench.models.leaves import leaf_modules
from expbench.models.nested import tensors_in
from expbench.prediction.events import LOSS, Allocation, Event, Gradient, Parameter, Segment


def trained_layers(model: nn.Module, blocks: Sequence[str], frozen: bool = False) -> list[str]:
    """As for a pipeline, a layer that does not train belongs to the segment before it.

    With `frozen` it has its own, or a frozen head and its chunked loss would count as a block's.
    """
    return [
        name
        for name, module in leaf_modules(model, blocks)
        if name in blocks or any(frozen or each.requires_grad for each in module.parameters())
    ]


class SegmentLog:
    """An operator of backward belongs to the segment whose forward made its autograd node."""

    def __init__(self) -> None:
        self.update: list[Event] = []
        self.parameters: dict[int, Parameter] = {}  # by the number of their storage
        self._phase: Literal["forward", "backward", "update"] | None = None
        self.restart()

    def restart(self) -> None:
        self.segments = [Segment("")]
        self._segment, self._first_nodes = self.segments[0], [0]
        self._calls = Counter[str]()  # by layer

    @property
    def is_step(self) -> bool:
        return self._phase in ("forward", "backward")

    def begin(self, phase: Literal["forward", "backward", "update"] | None) -> None:
        self._phase, self._end_of_forward = phase, next_node_number()

    def watch(self, model: nn.Module, layers: Iterable[str], blocks: Collection[str]) -> None:
        """Begins a segment whenever forward calls one of the layers."""
        inside: list[str] = []

        def enter(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
            if self._phase == "forward" and not (inside or is_in_backward()):
                self._calls[name] += 1
                inputs = (x for x in tensors_in((args, kwargs)) if x.requires_grad)
                received = sum(part.nbytes for each in inputs for part in inner_tensors(each))
                label = f"{name}@{self._calls[name]}" if self._calls[name] > 1 else name
                self._begin_segment(label, name in blocks, received)
            inside.append(name)

        def leave(*_: object) -> None:
            del inside[-1:]  # an earlier hook may have raised before `enter`

        for name in layers:
            module = model.get_submodule(name)
            module.register_forward_pre_hook(partial(enter, name), with_kwargs=True)
            module.register_forward_hook(leave, always_call=True)

    def end_model(self) -> None:
        self._segment.name = self._segment.name or "model"
        self._begin_segment(LOSS, False, 0)

    def _begin_segment(self, name: str, is_block: bool, received_bytes: int) -> None:
        if self._segment.name:  # the first segment also has whatever came before it
            self._segment = Segment(name)
            self.segments.append(self._segment)
            # The node of a reentrant checkpoint is made just before it calls the layer.
            first = next_node_number() - is_in_custom_function()
            self._first_nodes.append(max(first, self._first_nodes[-1]))
        self._segment.name, self._segment.is_block = name, is_block
        self._segment.received_bytes = received_bytes

    def add(self, event: Event) -> None:
        self._follow_backward()
        self._append(event)

    def free(self, event: Allocation) -> None:
        self._append(event)

    def count_flops(self, flops: float) -> None:
        if self.is_step:
            self._follow_backward()
            self._segment.flops += flops

    def use(self, storages: Iterable[int]) -> None:
        if self._phase == "forward":
            for storage in storages:
                if parameter := self.parameters.get(storage):
                    self._index_of(parameter)

    def add_gradient(self, parameter: Parameter) -> None:
        self.add(Gradient(self._index_of(parameter)))

    def add_unused(self, parameters: Iterable[Parameter]) -> None:
        """They take memory too. One of a block goes with it, since it may stand for others."""
        used = {parameter for segment in self.segments for parameter in segment.parameters}
        for parameter in (each for each in parameters if each not in used):
            owners = (x for x in self.segments if parameter.name.startswith(f"{x.name}."))
            next(owners, self.segments[0]).parameters.append(parameter)

    def separate_caches(self) -> None:
        """Gives each block what it leaves to be freed at the end of the model's forward.

        A block that stands for others, or is in another pipeline stage, then frees its own.
        """
        owners: dict[int, Segment] = {}
        for before, segment in pairwise(self.segments):
            for event in () if segment.is_block else list(segment.forward):
                if isinstance(event, Allocation) and event.storage in owners:
                    owners[event.storage].cached_bytes -= event.bytes
                    segment.forward.remove(event)
            if before.is_block:
                made = (x for x in before.forward if isinstance(x, Allocation) and x.bytes > 0)
                owners |= {x.storage: before for x in made if x.category == "activations"}

    def _index_of(self, parameter: Parameter) -> int:
        if parameter not in self._segment.parameters:
            self._segment.parameters.append(parameter)
        return self._segment.parameters.index(parameter)

    def _follow_backward(self) -> None:
        # Nodes that accumulate gradients, and those made during backward, have later numbers.
        node = running_node_number() if self._phase == "backward" else None
        if node is not None and node < self._end_of_forward:
            self._segment = self.segments[bisect_right(self._first_nodes, node) - 1]

    def _append(self, event: Event) -> None:
        if self._phase == "update":
            self.update.append(event)
        elif self._phase:
            getattr(self._segment, self._phase).append(event)
