"""Following a script's steps, and recording one microbatch and the update after it.

A microbatch lasts from an outermost call of a model to the end of the next backward. Of a step's
microbatches, the largest is recorded.
"""

import math
import pickle
import random
import sys
from contextlib import ExitStack
from functools import partial, wraps
from itertools import count
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from expbench.compat.dispatch import watching_triton
from expbench.measure.optimizers import parameters_of
from expbench.models.nested import tensors_in
from expbench.models.repeated_blocks import has_parameters
from expbench.prediction import caveats
from expbench.prediction.commands.inside.microbatch import Microbatch
from expbench.prediction.commands.inside.models import Models
from expbench.prediction.commands.inside.script import FakeScript
from expbench.prediction.commands.inside.shortcuts import Shortcuts
from expbench.prediction.commands.inside.summary import summarize
from expbench.prediction.events import LOSS
from expbench.script.observer import Observer

_MAX_MICROBATCHES = 4096
_MAX_DRY_RUNS = 8  # calls of backward before there is an optimizer
_LARGER = 1.1  # a microbatch has to be this much larger to be worth the seconds of recording it
_LAZY = "A lazy module would allocate its weights at this call: give the layer its input size."
_NO_MODEL = "It calls backward, and no call of an nn.Module led to that loss."
_NO_OPTIMIZER = "It calls backward and has no torch.optim.Optimizer, which is not modelled."
_NO_UPDATE = f"No optimizer took a step in {_MAX_MICROBATCHES} microbatches."
_UNLIKE = "The backward passes of its step go through different models, which is not modelled."
_TAKE_TURNS = "Its optimizers take turns, as a GAN's do, which is not modelled."


class StepRecorder:
    """Starts when it is created, and ends the process."""

    def __init__(self, script: FakeScript) -> None:
        self._script, self._log, self._stop = script, script.tracer.log, script.answers.stop
        self._shortcuts = Shortcuts()
        self._models = Models(script, self._shortcuts)
        self._step, self._thread = 1, get_ident()
        self._microbatches: list[Microbatch] = []  # of this step
        self._open: Microbatch | None = None
        self._recorded: Microbatch | None = None
        self._input_sizes: set[int] = set()
        self._updated: list[Optimizer] = []  # in the first step
        self._is_inside = self._is_in_backward = self._is_tracing = self._is_ending = False
        self._contexts, self._dry_runs = ExitStack(), count(1)
        self._watch_calls()
        self._watch_backward()
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(self._after_update)
        # It counts samples and tokens as for a measured script.
        self._observer = observer = Observer(lambda record: None, self._stop)
        observer.events.takes_values, observer.events.check_weights = False, None
        script.tracer.is_loading = lambda: observer.events.is_waiting

    @property
    def _is_recording(self) -> bool:
        return self._open is not None and self._open is self._recorded

    def _watch_calls(self) -> None:
        call = nn.Module.__call__

        @wraps(call)
        def watched(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            is_ours = not self._is_inside and get_ident() == self._thread
            if not (is_ours and has_parameters(module)) or self._script.tracer.is_loading():
                return call(module, *args, **kwargs)
            self._is_inside = self._script.tracer.is_in_model = True
            try:
                return self._outermost(module, partial(call, module), args, kwargs)
            finally:
                self._is_inside = self._script.tracer.is_in_model = False

        nn.Module.__call__ = watched  # type: ignore[method-assign]

    def _outermost(self, model: nn.Module, run: Any, args: Any, kwargs: Any) -> Any:
        if not self._is_tracing and any(map(is_lazy, model.parameters())):
            self._stop(_LAZY)
        self._start_tracing()
        self._models.prepare(model)
        if torch.is_grad_enabled():
            return self._call_in_step(model, run, args, kwargs)
        tracer = self._script.tracer
        if self._step == 1:
            is_evaluation = not model.training and self._models.is_trained(model)
        else:
            is_evaluation = not tracer.dependence.is_needed(model)
        if is_evaluation:
            with self._log.paused(), self._shortcuts.turned_on():
                output = self._shortcuts.call(model, run, args, kwargs)
        else:
            output = self._call_in_step(model, run, args, kwargs)
        tracer.dependence.note_call(model, tracer.storages(output))
        return output

    def _call_in_step(self, model: nn.Module, run: Any, args: Any, kwargs: Any) -> Any:
        if not self._models.optimizers:  # such as a dry run, which is no part of a step
            return self._shortcuts.call(model, run, args, kwargs)
        microbatch = self._open or self._begin(tensors_in((args, kwargs)))
        if torch.is_grad_enabled():
            microbatch.note_call(self._script)
        if not self._is_recording:
            return self._shortcuts.call(model, run, args, kwargs)
        before, output = _random_states(), run(*args, **kwargs)
        self._script.tracer.has_drawn |= _random_states() != before
        if self._is_recording:  # a LightningModule may have called backward
            self._log.end_model()
        return output

    def _start_tracing(self) -> None:
        """Not earlier, because preparing the data would be slow under the tracer."""
        if not self._is_tracing:
            self._is_tracing = True
            refusal = watching_triton(
                lambda kernel: self._stop(caveats.triton(kernel), self._log.is_step)
            )
            self._contexts.enter_context(refusal)
            self._contexts.enter_context(self._script.tracer)

    def _begin(self, inputs: list[Tensor]) -> Microbatch:
        self._log.begin(None)
        self._log.update.clear()
        self._open = microbatch = Microbatch(inputs, len(self._observer.events.step.calls))
        microbatch.note_gradients(self._models, is_backward=False)
        self._microbatches.append(microbatch)
        is_largest = self._recorded is None or microbatch.size > _LARGER * self._recorded.size
        if self._step == self._script.request.recorded_step and is_largest:
            self._recorded = microbatch
            self._shortcuts.turn_off()
            microbatch.start_recording(self._models, self._script)
        return microbatch

    def _watch_backward(self) -> None:
        backward = torch.autograd.backward

        @wraps(backward)
        def watched(*args: Any, **kwargs: Any) -> None:
            if self._is_in_backward:  # a reentrant checkpoint's, or a function mode's second call
                return backward(*args, **kwargs)
            if not self._models.optimizers:
                if next(self._dry_runs) > _MAX_DRY_RUNS:
                    self._stop(_NO_OPTIMIZER)
                return backward(*args, **kwargs)
            was_inside, self._is_inside, self._is_in_backward = self._is_inside, True, True
            self._before_backward((args, kwargs))
            backward(*args, **kwargs)
            self._is_inside, self._is_in_backward = was_inside, False
            return self._after_backward()

        torch.autograd.backward = watched

    def _before_backward(self, losses: Any) -> None:
        tracer = self._script.tracer
        tracer.dependence.note_backward(tracer.storages(losses), learns=self._step == 1)
        if self._open is None:
            self._stop(_UNLIKE if self._microbatches else _NO_MODEL)
        self._open.note_gradients(self._models, is_backward=True)
        if self._is_recording:
            for weight in self._models.parameters:  # the simulator adds a gradient to the last
                weight.grad = None
            if self._log.segments[-1].name != LOSS:
                self._log.end_model()
            self._log.begin("backward")

    def _after_backward(self) -> None:
        assert self._open
        self._open.calls = self._observer.events.step.calls[self._open.first_call :]
        self._input_sizes.add(sum(math.prod(call.shape) for call in self._open.calls))
        for weight in self._shortcuts.skipped_weights():  # the script may look at each gradient
            weight.grad = self._script.tensors.fake_like(weight)
        self._open, self._shortcuts.is_on = None, True
        # What follows the last backward, such as clipping, counts with the optimizer.
        self._log.begin("update" if self._recorded else None)
        if len({frozenset(x.callee for x in each.calls) for each in self._microbatches}) > 1:
            self._stop(_UNLIKE)
        if len(self._microbatches) > _MAX_MICROBATCHES:
            self._stop(_NO_UPDATE)

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        if self._is_ending or self._step != self._script.request.recorded_step:
            return
        if closure := kwargs.get("closure") or next(iter(args[1:]), None):
            with torch.enable_grad():
                closure()
        if self._recorded is None or self._open:  # a second optimizer of the step before
            return
        self._is_ending = True
        optimizers = self._updated or [optimizer]
        self._require_all_to_update(optimizers)
        steps = self._microbatches, self._recorded, self._observer.events.step, self._input_sizes
        self._script.answers.give(summarize(self._script, self._models, optimizers, *steps))

    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        if self._is_ending or not (self._microbatches or self._updated):
            return
        if optimizer not in self._updated:
            self._updated.append(optimizer)
        if self._step == 1:
            self._step, self._microbatches, self._open = 2, [], None
            self._observer.calls.learn()
            self._script.answers.note_first_step()

    def _require_all_to_update(self, optimizers: list[Optimizer]) -> None:
        if set(self._models.optimized_weights()) - set(parameters_of(optimizers)):
            self._stop(_TAKE_TURNS)


def _random_states() -> bytes:
    numpy = sys.modules.get("numpy.random")
    return pickle.dumps([random.getstate(), numpy and numpy.get_state()])
