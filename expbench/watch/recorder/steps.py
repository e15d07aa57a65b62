"""Making a step's record, on the training thread. This is most of what watching costs a job."""

from collections import deque
from collections.abc import Iterator
from time import perf_counter, thread_time, time
from typing import Any, NamedTuple

from ...script.observer import Observer, weights
from ...script.observer.calls import has_sequence_first_layer
from ...script.observer.records import StepRecord
from .. import layout
from .device import ACCELERATORS, NAN, Accelerator, CountReader, ForwardTime
from .facts import launcher_facts, rank_facts, resident_bytes
from .interpreter import Interpreter
from .tracer import Tracer
from .work import PaddingLearner, WorkCounter, read_counts

_pack = layout.STEP.pack
_READ_EVERY_S, _READ_DEVICE_MEMORY_EVERY_S = 0.05, 0.5
_FIRST_STEPS = 16  # these are searched for padding, and later each power of two
_MAX_DELAY_S = 1.0  # for a record whose counts have not come from the device
_MAX_QUEUED = 200_000


class _Unfinished(NamedTuple):
    """A record that awaits the device."""

    record: bytes
    forward: ForwardTime | None
    step: StepRecord


class Steps:
    def __init__(
        self, observer: Observer, reader: CountReader, interpreter: Interpreter, tracer: Tracer
    ) -> None:
        self._reader = reader
        self.count, self.ended_at = 0, perf_counter()
        self.facts: dict[str, Any] = {}
        self.first_after: tuple[float, int | None] = 0.0, None  # a time, and the step it fell in
        self._observer, self._interpreter, self._tracer = observer, interpreter, tracer
        self._events, self._timer = observer.events, observer.events.timer
        self._queue: deque[bytes | _Unfinished] = deque()
        self._work, self._padding = WorkCounter(), PaddingLearner(observer.calls)
        self._accelerator: Accelerator | None = None
        self._cpu_s, self._gc_s, self._compiles = NAN, 0.0, 0  # as the previous step ended
        self._host_bytes = self._device_bytes = NAN
        self._read_at = self._read_device_at = 0.0
        self._inspect_at = 0  # a step's number

    def end(self, step: StepRecord) -> None:
        number, interpreter, tracer = self.count, self._interpreter, self._tracer
        seconds = self._timer.end_step()
        data, forward, backward, optimizer, evaluation, checkpoint, communication, other = seconds
        now, cpu_s, gc_s = self._timer.since, thread_time(), interpreter.gc_s
        if number >= self._inspect_at:
            self._inspect(step)
        sample = self._accelerator.end_step() if self._accelerator else None
        if now >= self._read_at:
            self._read(now)
        is_late = self._accelerator or self._reader.has_been_used
        work = (NAN, NAN, NAN) if is_late else self._work.count(step)
        record = _pack(
            time(),
            (now - self.ended_at) * 1000 if number else NAN,
            data * 1000,
            forward * 1000,
            backward * 1000,
            optimizer * 1000,
            evaluation * 1000,
            checkpoint * 1000,
            communication * 1000,
            other * 1000,
            (gc_s - self._gc_s) * 1000,
            (cpu_s - self._cpu_s) * 1000,
            NAN,
            work[0],
            work[1],
            work[2],
            interpreter.compiles - self._compiles,
            self._host_bytes,
            self._device_bytes,
            number <= tracer.marks_until,
        )
        self._queue.append(_Unfinished(record, sample, step) if is_late else record)
        self.ended_at, self._cpu_s, self._gc_s = now, cpu_s, gc_s
        self.count, self._compiles = number + 1, interpreter.compiles
        if number + 1 >= tracer.acts_at:
            tracer.before_step(number + 1, self._accelerator)
            self._timer.listener = self._on_phase

    def take(self, is_last: bool) -> Iterator[bytes]:
        """The finished records, in order. Another thread calls this."""
        for _ in range(len(queue := self._queue)):
            record = queue[0]
            if isinstance(record, _Unfinished):
                if (finished := self._finish(record, is_last)) is None:
                    return
                record = finished
            queue.popleft()
            yield record

    def _finish(self, late: _Unfinished, is_last: bool) -> bytes | None:
        fields = dict(zip(layout.STEP_FIELDS, layout.STEP.unpack(late.record), strict=True))
        is_last_try = is_last or abs(time() - fields["ended_at"]) > _MAX_DELAY_S
        forward_ms = late.forward.ms if late.forward else NAN
        if not (read_counts(late.step, is_last_try) and (forward_ms is not None or is_last_try)):
            return None
        fields["device_forward_ms"] = NAN if forward_ms is None else forward_ms
        fields["samples"], fields["tokens"], fields["elements"] = self._work.count(late.step)
        return _pack(*fields.values())

    def _on_phase(self, phase: int) -> None:
        """It is only listening while there is something to do."""
        accelerator = self._accelerator
        if accelerator and accelerator.sampled:
            accelerator.on_phase(phase, self._events.is_capturing)
        elif not self._tracer.is_tracing:
            self._timer.listener = None
        self._tracer.stop_if_due()

    def _read(self, now: float) -> None:
        """Does what is too slow for each of a job's steps, if those are short."""
        self._read_at, self._host_bytes = now + _READ_EVERY_S, resident_bytes()
        if self.first_after[1] is None and now > self.first_after[0]:
            self.first_after = self.first_after[0], self.count
        if len(self._queue) > _MAX_QUEUED:
            raise RuntimeError("The recorder's thread has stopped.")
        if accelerator := self._accelerator:
            accelerator.sampled, self._timer.listener = ForwardTime(), self._on_phase
            if now >= self._read_device_at:
                self._read_device_at = now + _READ_DEVICE_MEMORY_EVERY_S
                self._device_bytes = accelerator.allocated_bytes()

    def _inspect(self, step: StepRecord) -> None:
        """Runs after each step that is inspected, and after the step before it."""
        # If a script trains on a thread of its own, the first step's calls are not seen.
        if (number := self.count) == 0 or (number == 1 and not self._has_models):
            self._describe_models()
        self._padding.learn(step, self._accelerator)
        is_next = number + 1 < _FIRST_STEPS or (number + 1).bit_count() == 1
        self._events.inspects = is_next
        is_due = is_next or self._padding.copies
        self._inspect_at = number + 1 if is_due else (1 << number.bit_length()) - 1

    def _describe_models(self) -> None:
        models = list(self._observer.calls.trained)
        self._has_models = bool(models)
        groups = (x for each in self._observer.updates.optimizers for x in each.param_groups)
        optimized = [x for group in groups for x in group["params"]]
        self._work.is_sequence_first = has_sequence_first_layer(models)
        devices = {x.device for x in (*optimized, *(x for m in models for x in m.parameters()))}
        device = min(devices, key=lambda x: (x.type in ("cpu", "meta"), str(x)), default=None)
        facts = {
            "device": device and str(device),
            "parameters": weights.count_parameters(models, optimized) or None,
            "replicas": weights.declared_replicas(models),
        }
        if device and device.type in ACCELERATORS:
            self._accelerator = Accelerator(device)
            facts |= self._accelerator.facts()
        self.facts = facts | launcher_facts() | rank_facts()
