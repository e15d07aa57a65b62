"""Listing a process's tensors once it has run out of memory, as a snapshot in torch's format.

Nothing is recorded while steps run, except the lines of the first forward pass. The rest is found
afterwards, among the objects that the exception keeps alive.

A watched job loads this package from a copy, so it has only relative imports, and needs only
Python 3.10 and torch 2.3.
"""

import mmap
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, NoReturn

from ...system.errors import is_out_of_memory
from .lines import LineTracer
from .snapshot import take_snapshot

LIGHTNING_STRATEGIES = (
    "lightning.pytorch.strategies.strategy",
    "pytorch_lightning.strategies.strategy",
)
_RESERVE_BYTES = 32 << 20
# Their exceptions quote that of another process.
_LAUNCHERS = ("torch.multiprocessing", "torch.distributed.elastic", "subprocess")


class MemoryExplainer:
    def __init__(self) -> None:
        self.lines = LineTracer()
        self._snapshot: bytes | None = None
        self._cause: int | None = None  # the id of the error that it is of
        self._reserve: mmap.mmap | None = None
        with suppress(OSError):  # it is never touched, so it counts only against ulimit
            self._reserve = mmap.mmap(-1, _RESERVE_BYTES, flags=mmap.MAP_PRIVATE)

    def explain(self, error: BaseException) -> bytes | None:
        """The pickled snapshot. None for another kind of error, or if it cannot be taken."""
        self.lines.stop()
        if self._reserve is not None:  # first, since even reading the error takes memory
            self._reserve.close()
        with suppress(Exception):  # the job's own error matters more
            if cause := out_of_memory_behind(error):
                if id(cause) != self._cause:  # its handlers may have freed memory since then
                    self._snapshot, self._cause = take_snapshot(cause, self.lines), id(cause)
                return self._snapshot
        return None


def before_exit_in_a_handler(callback: Callable[[BaseException], object]) -> None:
    """Hydra, torch.multiprocessing.spawn and many scripts catch an error, and call sys.exit."""
    exit_ = sys.exit

    @wraps(exit_)
    def watched(status: Any = None, /) -> NoReturn:
        _call_with_handled_error(callback)
        exit_(status)

    sys.exit = watched


def before_lightnings_teardown(callback: Callable[[BaseException], object], module: Any) -> None:
    """After an error, a Trainer moves its model to the CPU. `module` is in LIGHTNING_STRATEGIES."""
    teardown = module.Strategy.teardown

    @wraps(teardown)
    def watched(strategy: Any) -> None:
        _call_with_handled_error(callback)
        teardown(strategy)

    module.Strategy.teardown = watched


def _call_with_handled_error(callback: Callable[[BaseException], object]) -> None:
    if isinstance(error := sys.exc_info()[1], Exception):
        with suppress(Exception):
            callback(error)


def out_of_memory_behind(error: BaseException) -> BaseException | None:
    """The first of the exceptions that this one was raised from, if that ran out of memory."""
    if type(error).__module__.startswith(_LAUNCHERS):
        return None
    chain, cause = [error], error.__cause__
    while cause is not None and cause not in chain:
        chain.append(cause)
        cause = cause.__cause__
    return next((x for x in reversed(chain) if is_out_of_memory(f"{type(x).__name__}: {x}")), None)
