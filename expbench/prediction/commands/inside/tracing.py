"""The tracer and the log of a script, which run from its first call of a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from expbench.compat.dispatch import is_in_backward, is_recomputing
from expbench.compat.operators import ITEM
from expbench.models.nested import tensors_in
from expbench.prediction.commands.inside.answers import Answers
from expbench.prediction.commands.inside.dependence import Dependence
from expbench.prediction.events import Allocation, CollectiveCall, Event, Unmodelled
from expbench.prediction.recording.segments import SegmentLog
from expbench.prediction.recording.tracer import Tracer

_SOME_RANKS = "It communicates among only some ranks during its step, which is not modelled."


class ScriptLog(SegmentLog):
    """It also follows what is allocated while no phase is recorded."""

    def __init__(self) -> None:
        super().__init__()
        self.live: dict[int, int] = {}  # bytes, by storage

    @property
    def is_recording(self) -> bool:
        return self._phase is not None

    @contextmanager
    def paused(self) -> Iterator[None]:
        phase, self._phase = self._phase, None
        try:
            yield
        finally:
            self._phase = phase

    def add(self, event: Event) -> None:
        if isinstance(event, Allocation):
            self.live[event.storage] = event.bytes
        super().add(event)

    def free(self, event: Allocation) -> None:
        self.live.pop(event.storage, None)
        super().free(event)


class ScriptTracer(Tracer):
    log: ScriptLog

    def __init__(self, log: ScriptLog, answers: Answers) -> None:
        super().__init__(log, axes={}, ring=1)
        self._answers, self.dependence = answers, Dependence()
        self.is_in_model = self.has_recomputed = self.has_communicated = False
        self.has_drawn = False  # a single random number inside a model, as LayerDrop does
        self.is_loading: Callable[[], bool] = lambda: False

    def restart(self) -> None:
        """Forgets what earlier microbatches and evaluations have shown."""
        self.log.restart()
        self.guessed_values = self.has_drawn = False
        self.opaque.clear()
        self.shapeless.clear()

    def storages(self, nested: Any) -> Iterator[int]:
        for tensor in tensors_in(nested):
            yield self.number_of(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_loading() or self._prepares_data(args, kwargs):
            return func(*args, **kwargs or {})
        try:
            return super().__torch_dispatch__(func, types, args, kwargs)
        except Unmodelled as error:
            self._answers.stop(str(error), is_final=self.log.is_step)

    def _prepares_data(self, args: Any, kwargs: Any) -> bool:
        """Whether it is an operator on real tensors, outside of any model and of the recording."""
        if self.is_in_model or self.log.is_recording or is_in_backward():
            return False
        return all(map(self.knows, tensors_in((args, kwargs))))

    def _run(
        self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor], group: Any | None
    ) -> Any:
        if group and all(map(self.knows, inputs)):  # such as a count of tokens, like the peers'
            return func(*args, **kwargs)
        return super()._run(func, args, kwargs, inputs, group)

    def _note(
        self,
        func: Any,
        args: Any,
        kwargs: Any,
        inputs: list[Tensor],
        known: set[int],
        output: Any,
        group: dist.ProcessGroup | None,
    ) -> None:
        self.dependence.note_operator(known, self.storages(output))
        self.has_recomputed |= self.log.is_step and is_recomputing()
        if self.is_in_model and torch.Tag.nondeterministic_seeded in func.tags:
            self.has_drawn |= all(each.numel() == 1 for each in tensors_in(output))
        has_really_run = group is not None and all(map(self.knows, inputs))
        super()._note(func, args, kwargs, inputs, known, output, group)
        if has_really_run:
            self._overwritten -= known

    def _guess(self, func: Any, tensor: Tensor) -> float | bool:
        """Outside the model, a number is read to be logged, and decides no shape."""
        if self.is_in_model or func is not ITEM:
            return super()._guess(func, tensor)
        return False if tensor.dtype == torch.bool else 1.0 if tensor.is_floating_point() else 1

    def _collective(
        self, name: str, inputs: list[Tensor], output: Any, group: dist.ProcessGroup
    ) -> CollectiveCall | None:
        if self.log.is_step and 1 < group.size() < dist.get_world_size():
            raise Unmodelled(_SOME_RANKS)
        self.has_communicated |= any(each.numel() > 1 for each in inputs)
        self._axes = {tuple(range(dist.get_world_size())): "shard"}
        return super()._collective(name, inputs, output, group)
