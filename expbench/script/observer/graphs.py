"""The events of a step. Those inside a CUDA graph's capture happen again at each replay."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .faults import raise_if_from_a_signal
from .phases import PhaseTimer
from .records import StepRecord

Event = Callable[[], object]


class Events:
    def __init__(self, on_error: Callable[[Exception], object] | None = None) -> None:
        self.step, self.timer = StepRecord(), PhaseTimer()
        self.is_off, self._on_error = False, on_error
        # Once it is off, each backward calls this, for what only the training thread can undo.
        self.clean_up: Callable[[], None] | None = None
        self.backwards = 0  # the number of backward calls so far
        self.is_inside = False  # whether a watched call or a backward is running
        self.inspects = True  # whether to read tensor values too, which takes a little time
        self.takes_values = True  # whether to keep losses, and checksums of inspected steps
        self.is_waiting = False  # for a DataLoader
        self.thread: int | None = get_ident()  # the one that trains
        # Looks for an update by hand. None once an optimizer has updated.
        self.check_weights: Callable[[], None] | None = None
        self.before_first_forward: Callable[[], None] | None = None  # the first with gradients
        self.is_capturing = False
        self._capture: list[Event] = []  # the events of the graph being captured
        self._by_graph: WeakKeyDictionary[Any, list[Event]] = WeakKeyDictionary()
        self._watch_graphs()

    @property
    def is_inspecting(self) -> bool:
        return self.inspects and not self.is_capturing

    def turn_off(self) -> None:
        """From now on, each wrapper only calls what it wraps."""
        self.is_off, self.thread = True, None
        self.check_weights = self.timer.listener = None

    def fail(self, error: Exception) -> None:
        """Each wrapper calls this for an exception in the observer's own code."""
        if self._on_error is None:
            raise error
        raise_if_from_a_signal(error)
        self.turn_off()
        with suppress(Exception):
            self._on_error(error)

    def emit(self, event: Event) -> None:
        """Runs the event now, or at each replay if capturing, so that it stays out of the graph."""
        if self.is_capturing:
            self._capture.append(event)
        else:
            event()

    def _watch_graphs(self) -> None:
        kind: Any = torch.cuda.CUDAGraph
        begin, end, replay = kind.capture_begin, kind.capture_end, kind.replay

        @wraps(begin)
        def watched_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
            begin(graph, *args, **kwargs)
            try:
                self._capture = self._by_graph[graph] = []
                self.is_capturing = True
            except Exception as error:
                self.fail(error)

        @wraps(end)
        def watched_end(graph: Any, *args: Any, **kwargs: Any) -> None:
            self.is_capturing, self._capture = False, []
            end(graph, *args, **kwargs)

        @wraps(replay)
        def watched_replay(graph: Any, *args: Any, **kwargs: Any) -> None:
            replay(graph, *args, **kwargs)
            self.step.was_replayed = True
            if not (self.is_inside or self.is_off):  # inside a call, that call is what counts
                try:
                    for event in self._by_graph.get(graph, ()):
                        event()
                except Exception as error:
                    self.fail(error)

        kind.capture_begin, kind.capture_end = watched_begin, watched_end
        kind.replay = watched_replay
