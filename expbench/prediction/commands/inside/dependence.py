"""Telling a teacher or a frozen encoder from an evaluation: the loss depends on its output."""

from collections import Counter
from collections.abc import Iterable

from torch import nn


class Dependence:
    """It watches the calls without gradients of one step, and then knows those of the next."""

    def __init__(self) -> None:
        self._sources: dict[int, frozenset[int]] = {}  # the ids of models, by storage
        self._calls = Counter[int]()  # of each model, since the last backward
        self._needed: dict[int, int] = {}  # how many of those a microbatch needs

    def is_needed(self, model: nn.Module) -> bool:
        return self._calls[id(model)] < self._needed.get(id(model), 0)

    def note_call(self, model: nn.Module, outputs: Iterable[int]) -> None:
        self._calls[id(model)] += 1
        self._add(frozenset([id(model)]), outputs)

    def note_operator(self, inputs: Iterable[int], outputs: Iterable[int]) -> None:
        if self._sources and (sources := self._sources_of(inputs)):
            self._add(sources, outputs)

    def note_backward(self, losses: Iterable[int], learns: bool) -> None:
        if learns:
            self._needed = {model: self._calls[model] for model in self._sources_of(losses)}
        self._calls.clear()

    def _sources_of(self, storages: Iterable[int]) -> frozenset[int]:
        return frozenset().union(*(self._sources.get(storage, ()) for storage in storages))

    def _add(self, sources: frozenset[int], storages: Iterable[int]) -> None:
        for storage in storages:
            self._sources[storage] = sources | self._sources.get(storage, sources)
