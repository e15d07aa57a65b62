"""Sorting a step's events into pieces: the blocks, and the layers outside of them."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import Literal

from expbench.compat.weightless import next_node_number, running_node_number
from expbench.prediction.events import Allocation, Event, Gradient, Parameter, Piece


class PieceLog:
    """An operator of backward belongs to the piece whose forward made its autograd node."""

    def __init__(self) -> None:
        self.pieces = [Piece("")]
        self.update: list[Event] = []
        self.parameters: dict[int, Parameter] = {}  # by the number of their storage
        self._phase: Literal["forward", "backward", "update"] | None = None
        self._first_nodes = [0]
        self._piece = self.pieces[0]

    @property
    def is_step(self) -> bool:
        return self._phase in ("forward", "backward")

    @property
    def is_in_block_forward(self) -> bool:
        return self._phase == "forward" and self._piece.is_block

    def begin(self, phase: Literal["forward", "backward", "update"] | None) -> None:
        self._phase, self._end_of_forward = phase, next_node_number()

    def begin_piece(self, name: str, is_block: bool, received_bytes: int) -> None:
        if self._piece.name:  # the first piece also has whatever came before it
            self._piece = Piece(name)
            self.pieces.append(self._piece)
            self._first_nodes.append(next_node_number())
        self._piece.name, self._piece.is_block = name, is_block
        self._piece.received_bytes = received_bytes

    def add(self, event: Event) -> None:
        self._follow_backward()
        self._append(event)

    def free(self, event: Allocation) -> None:
        self._append(event)

    def count_flops(self, flops: float) -> None:
        if self.is_step:
            self._follow_backward()
            self._piece.flops += flops

    def use(self, storages: Iterable[int]) -> None:
        for storage in storages if self._phase == "forward" else ():
            if parameter := self.parameters.get(storage):
                self._index_of(parameter)

    def add_gradient(self, parameter: Parameter) -> None:
        self.add(Gradient(self._index_of(parameter)))

    def _index_of(self, parameter: Parameter) -> int:
        if parameter not in self._piece.parameters:
            self._piece.parameters.append(parameter)
        return self._piece.parameters.index(parameter)

    def _follow_backward(self) -> None:
        # Nodes that accumulate gradients, and those made during backward, have later numbers.
        node = running_node_number() if self._phase == "backward" else None
        if node is not None and node < self._end_of_forward:
            self._piece = self.pieces[bisect_right(self._first_nodes, node) - 1]

    def _append(self, event: Event) -> None:
        if self._phase == "update":
            self.update.append(event)
        elif self._phase:
            getattr(self._piece, self._phase).append(event)
