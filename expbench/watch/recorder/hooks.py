"""Connecting the recorder to a process: its steps, its process group, its forks and its end."""

import atexit
import json
import os
import sys
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch.distributed

from ...measure.out_of_memory import (
    LIGHTNING_STRATEGIES,
    MemoryExplainer,
    before_exit_in_a_handler,
    before_lightnings_teardown,
    out_of_memory_behind,
)
from ...script.imports import after_import, on_callback_error
from ...script.observer import Observer
from ...script.observer.checkpoints import watch_checkpoints
from ...script.observer.internals.process import watch_spawned_function
from ...script.observer.phases import BACKWARD, DATA, FORWARD
from ...script.observer.records import StepRecord
from .. import layout
from .communication import watch_communication
from .device import CountReader
from .interpreter import Interpreter
from .kineto import OtherProfilers
from .recorder import Recorder


class Hooks:
    """Only a process that looks like a rank gets a Recorder, with its threads and files."""

    def __init__(self, folder: str) -> None:
        self._folder, self._options = Path(folder), json.loads(os.environ[layout.VARIABLE])
        self._recorder: Recorder | None = None
        self._observer = Observer(self._end_step, self._no_step, self._give_up)
        events = self._events = self._observer.events
        events.takes_values, events.timer.listener = False, self._on_phase
        on_callback_error(events.fail)
        watch_checkpoints(events)
        self._interpreter = Interpreter(events)
        self._others = OtherProfilers(events)
        self._reader = self._observer.calls.read_later = CountReader()
        if torch.distributed.is_available():
            self._watch_process_groups()
            watch_communication(events)
        self._explainer = MemoryExplainer()
        events.before_first_forward = self._explainer.lines.start
        self._watch_exits()
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)

    def _started(self) -> Recorder:
        if self._recorder is None:
            self._events.timer.listener = None
            parts = self._observer, self._reader, self._interpreter, self._others
            self._recorder = Recorder(self._folder, self._options, *parts)
        return self._recorder

    def _guarded(self, function: Callable[..., object], *args: object) -> None:
        try:
            function(*args)
        except Exception as error:
            self._events.fail(error)

    def _on_phase(self, phase: int) -> None:
        if phase == BACKWARD:
            self._started()

    def _end_step(self, step: StepRecord) -> None:
        (self._recorder or self._started()).steps.end(step)

    def _no_step(self, reason: str) -> None:
        self._started().no_step(reason)

    def _give_up(self, error: Exception) -> None:
        if self._recorder:
            self._recorder.give_up(error)

    def _watch_process_groups(self) -> None:
        """Starting there lets a hang before the first step be captured."""
        initialize = torch.distributed.init_process_group

        @wraps(initialize)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if not self._events.is_off:
                self._guarded(self._started)
            return initialize(*args, **kwargs)

        def replace(module: Any) -> None:
            if getattr(module, "init_process_group", None) is initialize:
                module.init_process_group = watched

        for name in ("", ".distributed_c10d", ".device_mesh"):
            after_import(f"torch.distributed{name}", replace)

    def _watch_exits(self) -> None:
        """The processes that multiprocessing forks end with os._exit, which skips atexit."""
        exit_at_once = os._exit

        @wraps(exit_at_once)
        def watched(status: int) -> Any:
            try:
                self._guarded(self._close, None)
            finally:
                exit_at_once(status)

        os._exit = watched
        atexit.register(self._at_exit)
        before_exit_in_a_handler(self._explain)
        for name in LIGHTNING_STRATEGIES:
            after_import(name, partial(before_lightnings_teardown, self._explain))
        watch_spawned_function(lambda error: self._guarded(self._close, error))

    def _at_exit(self) -> None:
        # Python leaves an uncaught exception there, whichever excepthook the script has set.
        self._guarded(self._close, getattr(sys, "last_value", None))

    def _explain(self, error: BaseException) -> None:
        is_new = not (self._events.is_off or (self._recorder and self._recorder.has_run_out))
        if is_new and ((snapshot := self._explainer.explain(error)) or out_of_memory_behind(error)):
            self._started().ran_out_of_memory(error, snapshot)

    def _close(self, error: BaseException | None) -> None:
        if error:
            self._explain(error)
        seconds = self._events.timer.seconds
        has_trained = seconds[DATA] or seconds[FORWARD]
        if error and has_trained and not self._events.is_off:
            self._started()
        if self._recorder:
            self._recorder.close(error)

    def _before_fork(self) -> None:
        if self._recorder:  # a child would inherit the profiler, and never stop it
            self._guarded(self._recorder.tracer.interrupt)

    def _after_fork(self) -> None:
        self._recorder = None
        self._interpreter.on_recompile = self._others.interrupt = None
        if not self._events.is_off:
            self._events.timer.listener = self._on_phase
