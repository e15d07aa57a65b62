"""Choosing the random numbers that a step draws, since they may decide which layers run."""

import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from expbench.compat.dispatch import named_arguments
from expbench.prediction.recording.tracer import Tracer

GOLDEN = (5**0.5 - 1) / 2  # its multiples cover the unit interval most evenly
_MAX_REGULAR_DRAWS = 1000  # a loop that draws until it gets a new number has to end
_MAX_ELEMENTS = 256  # more numbers than that are noise or a mask, and average out
_UNIFORM = ("rand", "rand_like", "uniform_")


class Draws:
    """Numbers from 0 to 1. Each is `stride` more than the one before, and wraps around."""

    def __init__(self, first: float, stride: float = GOLDEN) -> None:
        self._first, self._stride = first, stride
        self.restart()

    def restart(self) -> None:
        self._latest, self.count = self._first, 0
        self.has_others = False  # numbers that are only seeded, and not chosen

    def next(self) -> float:
        number = self._latest
        self.count += 1
        stride = self._stride if self.count < _MAX_REGULAR_DRAWS else GOLDEN
        self._latest = (number + stride) % 1
        return number

    @contextmanager
    def on_the_host(self, model: nn.Module) -> Iterator[None]:
        """Chooses the numbers of Python's generators, and notices those of numpy's."""
        generators = _numpy_generators(model)

        def states() -> bytes:
            own = [generator.state for generator in generators]
            return pickle.dumps([random.getstate(), np.random.get_state(), own])

        with ExitStack() as stack:
            for generator in generators:
                stack.callback(setattr, generator, "state", generator.state)
                generator.state = type(generator)(0).state
            for owner, name, function in (
                (random, "random", self.next),
                (random.Random, "random", lambda _: self.next()),
                (random.Random, "_randbelow", lambda _, bound: int(self.next() * bound)),
            ):
                stack.enter_context(mock.patch.object(owner, name, function))
            before = states()
            yield
            self.has_others |= states() != before


class DrawingTracer(Tracer):
    """Gives the small random tensors of a step their values from `draws`."""

    def __init__(self, draws: Draws, *args: Any) -> None:
        super().__init__(*args)
        self._draws = draws
        # By the generator's state, which a checkpoint restores so as to draw the same again.
        self._drawn: dict[bytes, list[float]] = {}

    def _run(
        self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor], group: Any | None
    ) -> Any:
        if not (self.log.is_step and torch.Tag.nondeterministic_seeded in func.tags):
            return super()._run(func, args, kwargs, inputs, group)
        state = (kwargs.get("generator") or torch.default_generator).get_state().numpy().tobytes()
        output = super()._run(func, args, kwargs, inputs, group)
        is_known = isinstance(output, Tensor) and all(map(self.knows, [output, *inputs]))
        if is_known and 0 < output.numel() <= _MAX_ELEMENTS:
            self._choose(func, named_arguments(func, args) | kwargs, output, state)
        return output

    def _choose(self, func: Any, given: dict[str, Any], output: Tensor, state: bytes) -> None:
        name = func.overloadpacket.__name__
        if name not in (*_UNIFORM, "randint", "bernoulli"):
            # Dropout draws its mask in place.
            self._draws.has_others |= name not in ("bernoulli_", "native_dropout")
            return
        if state not in self._drawn:
            self._drawn[state] = [self._draws.next() for _ in range(output.numel())]
        numbers = torch.tensor(self._drawn[state], dtype=torch.float64).view(output.shape)
        if name == "bernoulli":
            output.copy_(numbers < given.get("p", given["self"]))
        elif name == "randint":
            low = given.get("low", 0)
            output.copy_((low + numbers * (given["high"] - low)).floor())
        else:
            low = given.get("from", 0)
            output.copy_(low + numbers * (given.get("to", 1) - low))


def _numpy_generators(model: nn.Module) -> set[Any]:
    """The bit generators that the model's modules, or the files that define them, hold."""
    modules = list(model.modules())
    files = {sys.modules.get(type(module).__module__) for module in modules} - {None}
    values = (value for holder in (*modules, *files) for value in vars(holder).values())
    return {x.bit_generator for x in values if type(x) is np.random.Generator}
