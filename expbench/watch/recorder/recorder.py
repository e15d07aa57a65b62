"""Recording one rank. A thread collects its steps a few times a second, and looks for trouble."""

import json
import time
from contextlib import suppress
from pathlib import Path
from threading import Event, Lock, get_ident
from typing import Any

from ...script.observer import Observer
from .. import layout
from .device import CountReader
from .facts import error_facts, gpu_name, launcher_facts, rank_facts, static_facts
from .files import Files, start_thread
from .hangs import HangWatcher
from .interpreter import Interpreter
from .kineto import OtherProfilers
from .planner import Planner
from .steps import Steps
from .tracer import Tracer
from .triggers import Triggers

_PERIOD_S, _LARGE_PERIOD_S, _LARGE_WORLD = 0.2, 1.0, 16  # many ranks would load the file server
_MAX_RECOMPILE_EVENTS = 1000


class Recorder:
    def __init__(
        self,
        folder: Path,
        options: dict[str, Any],
        observer: Observer,
        reader: CountReader,
        interpreter: Interpreter,
        others: OtherProfilers,
    ) -> None:
        self._settings: layout.Settings = options["settings"]
        self._events, self._interpreter = observer.events, interpreter
        facts: dict[str, Any] = static_facts(options["launch"]) | launcher_facts()
        self._facts = facts
        self._written_facts: dict[str, Any] = {}
        name = f"{facts['host']}-{facts['pid']}-{int(facts['started_at'])}"
        self._files = files = Files(folder, name, lambda: self.steps.count)
        self._triggers = triggers = Triggers()
        events, compiles = self._events, lambda: interpreter.compiles
        self.tracer = Tracer(files, self._settings, facts, events, triggers, others, compiles)
        self.steps: Steps = Steps(observer, reader, interpreter, self.tracer)
        self._planner = Planner(files, self.tracer, triggers)
        self._hangs: HangWatcher | None = None
        self._alive_at, self._recompiles, self._has_no_step = 0.0, 0, False
        self.has_run_out = False
        self._closing, self._updating = Event(), Lock()
        interpreter.on_recompile = self._recompiled
        self._write_facts()
        with suppress(RuntimeError):  # Python 3.12 starts none while it exits
            files.start()
            start_thread(self._run)

    def no_step(self, reason: str) -> None:
        if not self._has_no_step:
            self._has_no_step = True
            self._files.event("no_step", reason=reason)

    def ran_out_of_memory(self, error: BaseException, snapshot: bytes | None) -> None:
        self.has_run_out = True
        self._facts["device_name"] = self._facts["device_name"] or gpu_name()
        if snapshot:
            self._files.replace(f"{layout.RANKS}/{self._files.name}.pickle", snapshot)
        self._files.event("error", **error_facts(error) | {"is_out_of_memory": True})

    def give_up(self, error: Exception) -> None:
        """Keeps what was recorded so far."""
        self._events.turn_off()
        self._events.clean_up = self.tracer.abandon
        with suppress(Exception):
            self.tracer.abandon()
        if not self._closing.is_set():
            self._closing.set()
            self._files.event("gave_up", reason=error_facts(error)["traceback"])
            start_thread(self._finish)

    def close(self, error: BaseException | None) -> None:
        events, is_open = self._events, not self._closing.is_set()
        is_training_thread = get_ident() == events.thread
        try:
            if is_open and is_training_thread:
                if events.check_weights:  # finds the last update that was made by hand
                    events.check_weights()
                self.tracer.interrupt()
            if is_open:
                events.timer.enter(events.timer.phase)
                phases = zip(layout.PHASES, events.timer.seconds, strict=True)
                if error and not self.has_run_out:
                    self._files.event("error", **error_facts(error))
                self._files.event("exit", phases_ms={name: 1000 * s for name, s in phases})
        finally:
            self._closing.set()
            events.turn_off()
            with suppress(Exception):
                self.tracer.abandon()
            self._finish(has_gone_on=error is None and is_training_thread)

    def _finish(self, has_gone_on: bool = False) -> None:
        # A signal handler may exit the process in the middle of this, on the same thread.
        if self._updating.acquire(timeout=3):
            try:
                if hangs := self._hangs:
                    self._hangs = None
                    hangs.close(has_gone_on)
                self._collect(is_last=True)
                self._files.announces_exit = (self._facts["rank"] or 0) < layout.TRACED_RANKS
            finally:
                self._updating.release()
                self._files.close()

    def _run(self) -> None:
        try:
            with self._updating:
                if not self._closing.is_set():
                    parts = self._events, self.steps, self._interpreter
                    self._hangs = HangWatcher(self._files, self._settings["hang_s"], *parts)
            period_s = 0.0
            while not self._closing.wait(period_s):
                is_large = (self._facts["world_size"] or 1) > _LARGE_WORLD
                period_s = _LARGE_PERIOD_S if is_large else _PERIOD_S
                with self._updating:
                    self._update(period_s)
        except Exception as error:
            self.give_up(error)

    def _update(self, period_s: float) -> None:
        if self._hangs is None:  # it was closed meanwhile
            return
        self._collect(is_last=False)
        self._hangs.update(self._triggers.recent_s)
        self._planner.update(self.steps.count, lead_s=4 * period_s)
        self._files.wake()
        if self._files.has_failed:
            raise OSError(f"{self._files.folder} could not be written for too long.")

    def _collect(self, is_last: bool) -> None:
        self._write_facts()
        if records := b"".join(self.steps.take(is_last)):
            self._files.append("steps", records)
            self._triggers.add(records)
        now, timer = time.time(), self._events.timer
        if is_last or abs(now - self._alive_at) > layout.ALIVE_EVERY_S:
            self._alive_at = now
            alive: layout.Alive = {
                "at": now,
                "steps": self.steps.count,
                "phase": layout.PHASES[timer.phase],
                "progress_at": now - (time.perf_counter() - timer.since),
            }
            name = f"{layout.RANKS}/{self._files.name}.alive"
            self._files.replace(name, json.dumps(alive).encode())

    def _write_facts(self) -> None:
        self._facts |= self.steps.facts or rank_facts()
        if self._facts != self._written_facts:
            self._written_facts = dict(self._facts)
            self._files.event("process", **self._facts)

    def _recompiled(self, **fields: object) -> None:
        self._recompiles += 1
        if self._recompiles <= _MAX_RECOMPILE_EVENTS:
            self._files.event("recompile", **fields)
