"""Watching the outermost calls of a script's modules and compiled functions."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

from torch import Tensor, is_grad_enabled, nn

from .batches import batch_of, listed_samples, packed_sequences
from .compiled import watch_compiled_functions
from .faults import raise_if_from_a_signal
from .graphs import Events
from .inputs import Named, main_input, named_tensors
from .internals import (
    base_of,
    is_being_transformed,
    not_compiled_by_itself,
    version_of,
    watch_module_calls,
)
from .phases import FORWARD
from .records import MAX_KEPT, Call
from .tokens import Text, TokenCounter
from .usual import UsualCall
from .weights import checksum, local_part, weights_checksum

_SEQUENCE_LAYERS = (nn.RNNBase, nn.MultiheadAttention)  # these are sequence-first by default
_BATCH_AWARE_LAYERS = (*_SEQUENCE_LAYERS, nn.RNNCellBase)
_INNER_LAYERS = (*_BATCH_AWARE_LAYERS, nn.Embedding)
_OUTPUTS_HOOKED = 4  # how many outputs at each end of the list get a backward hook
_CALLS_KEPT = 256  # to learn from: a script may make any number before its first step


def has_sequence_first_layer(models: Iterable[nn.Module]) -> bool:
    layers = (x for model in models for x in model.modules() if isinstance(x, _SEQUENCE_LAYERS))
    return any(not x.batch_first for x in layers)


class _Pending:
    """A call that counts only once backward reaches it, unlike an evaluation with gradients."""

    __slots__ = ("callee", "describe", "inner_batch", "is_counted")

    def __init__(self, callee: Any, describe: Callable[[], Call]) -> None:
        self.callee, self.describe, self.is_counted = ref(callee), describe, False
        self.inner_batch: int | None = None


class _Callee:
    """What is kept for a module or a compiled function, without keeping it alive."""

    def __init__(self, callee: Any) -> None:
        module = callee if isinstance(callee, nn.Module) else None
        trained = (x for x in (() if module is None else module.parameters()) if x.requires_grad)
        self.counter = TokenCounter(module)
        self.weight = (lambda: None) if (first := next(trained, None)) is None else ref(first)
        self.version = 0  # of that weight, at the latest call
        self.shapes: object = None  # of the inputs of the latest call


class CallWatcher:
    def __init__(self, events: Events) -> None:
        self.trained: WeakSet[nn.Module] = WeakSet()
        self.weights: dict[int, Tensor] = {}  # a checksum by module id, from the inspected steps
        # Replaces a count that is on an accelerator.
        self.read_later: Callable[[Tensor], Any] | None = None
        self._events = events
        # Where values are not taken, a step like the last one gets no backward hook: if it makes a
        # single call, that is the one that it trains on.
        self._usual: UsualCall | None = None
        self._may_assume = True  # until a step makes several
        self._callees: WeakKeyDictionary[Any, _Callee] = WeakKeyDictionary()
        self.to_learn: deque[tuple[TokenCounter, list[Text]]] = deque(maxlen=_CALLS_KEPT)
        self._running_call: _Pending | None = None
        # Callees without gradients: the number of backward calls before their latest call, and
        # whether they were called before the previous backward too.
        self._gradless: WeakKeyDictionary[Any, tuple[int, bool]] = WeakKeyDictionary()
        self._latest_call: _Pending | None = None  # cleared by the next backward
        self._latest_input: Callable[[], Tensor | None] = lambda: None
        self._deepspeed_optimizer: Callable[[], Any] = lambda: None
        watch_module_calls(events, self._outermost, _INNER_LAYERS, self._inner_layer)
        watch_compiled_functions(events, self._outermost)

    def learn(self) -> None:
        """Learns the padding id. Call it between steps, since it synchronizes with the device."""
        while self.to_learn:
            counter, texts = self.to_learn.pop()
            with suppress(Exception):
                counter.learn(texts)

    def backward_began(self) -> None:
        """A compiled step, or a LightningModule's, may run backward inside the outermost call."""
        self._latest_call = None
        if self._running_call:
            self._count_call(self._running_call)

    def loss_scale(self) -> float:
        """DeepSpeed's engine scales an fp16 loss by itself, with no GradScaler."""
        return float(getattr(self._deepspeed_optimizer(), "loss_scale", 1))

    @not_compiled_by_itself
    def _outermost(self, callee: Any, run: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        events, pending = self._events, None
        # The modules that a DataLoader calls are transforms.
        if get_ident() != events.thread or events.is_waiting:
            return run(*args, **kwargs)
        phase = events.timer.phase
        try:
            if events.check_weights:
                events.check_weights()
            if is_grad_enabled():
                if before := events.before_first_forward:
                    events.before_first_forward = None
                    before()
                events.timer.enter(FORWARD)
                step, usual = events.step, self._usual
                if (
                    usual
                    and usual.callee() is callee
                    and not (step.calls or step.batches or events.inspects or events.is_capturing)
                    and (call := usual.describe(args, kwargs, self.read_later))
                ):
                    step.calls.append(call)
                    step.is_assumed = True
                else:
                    self._running_call = pending = self._begin(callee, args, kwargs)
            else:
                self._begin_without_gradients(callee)
        except Exception as error:
            events.fail(error)
        events.is_inside, output = True, None
        try:
            return (output := run(*args, **kwargs))
        finally:
            events.is_inside, self._running_call = False, None
            try:
                events.timer.enter(phase)
                if pending:
                    self._hook(pending, output)
            except Exception as error:
                events.fail(error)

    def _begin_without_gradients(self, callee: Any) -> None:
        """It is an evaluation, unless it is a teacher or an encoder, which each backward needs."""
        events, is_needed = self._events, False
        events.step.other_calls += 1
        with suppress(TypeError):  # a module may be unhashable
            before, is_needed = self._gradless.get(callee, (-2, False))
            if before != events.backwards:
                is_needed = before == events.backwards - 1 and callee not in self.trained
                self._gradless[callee] = events.backwards, is_needed
        if is_needed:
            events.timer.enter(FORWARD)
        else:
            events.timer.enter_evaluation()

    def _begin(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> _Pending | None:
        """Returns None for a call that brings no new batch."""
        try:
            inputs = named_tensors(args) + named_tensors(kwargs) if kwargs else named_tensors(args)
            main = main_input(inputs)
            if main is None or is_being_transformed():
                return None
            if main.grad_fn is not None and main is not kwargs.get("inputs_embeds"):
                # It continues another call, as a head or a loss does.
                if len(continued := self._events.step.continued) < MAX_KEPT:
                    continued.add(id(callee))
                if isinstance(callee, _BATCH_AWARE_LAYERS) and self._latest_call:
                    self._note_layer(self._latest_call, callee, args, kwargs)
                return None
            self._note_batch()
            has_the_last_input = self._latest_input() is main
            self._latest_input = ref(main)
            if self._is_repeated(callee, has_the_last_input):
                return None
            is_summed = self._events.takes_values and self._events.is_inspecting
            if is_summed and isinstance(callee, nn.Module):
                self.weights[id(callee)] = weights_checksum(callee)
            describe = partial(
                self._describe, callee, inputs, listed_samples(args), has_the_last_input
            )
            if not self._events.is_capturing:  # in a CUDA graph, inputs are read at each replay
                describe = partial(_same, call := describe())
                self._remember(callee, args, kwargs, call)
            pending = _Pending(callee, describe)
            self._latest_call = pending
            if isinstance(callee, _BATCH_AWARE_LAYERS):
                self._note_layer(pending, callee, args, kwargs)
            return pending
        except Exception as error:  # no kind of tensor may make the script fail
            raise_if_from_a_signal(error)
            return None

    def _note_batch(self) -> None:
        step = self._events.step
        step.batches += 1
        if step.is_assumed or step.batches > 1:
            self._usual, self._may_assume = None, False

    def _remember(self, callee: Any, args: Any, kwargs: dict[str, Any], call: Call) -> None:
        events, known = self._events, self._state_of(callee)
        if self._may_assume and not events.takes_values and callee in self.trained:
            # Shapes that vary would have it made again in every step.
            is_repeated, known.shapes = known.shapes == call.shapes, call.shapes
            if is_repeated:
                usual = UsualCall(callee, args, kwargs, call, known.counter)
                self._usual, self._may_assume = (usual, True) if usual.is_usable else (None, False)

    def _is_repeated(self, callee: Any, has_the_last_input: bool) -> bool:
        """Whether this step already trained on this input and has since updated the weights."""
        known, step = self._state_of(callee), self._events.step
        weight = known.weight()
        before, known.version = known.version, 0 if weight is None else version_of(weight)
        if has_the_last_input and step.calls and before != known.version:
            step.is_repeating = step.calls[-1].callee == id(callee)
        return step.is_repeating and has_the_last_input

    def _state_of(self, callee: Any) -> "_Callee":
        if (known := self._callees.get(callee)) is None:
            known = self._callees[callee] = _Callee(callee)
            if hasattr(optimizer := vars(callee).get("optimizer"), "loss_scale"):
                self._deepspeed_optimizer = ref(optimizer)
        return known

    def _describe(
        self, callee: Any, inputs: Named, items: int | None, has_the_last_input: bool
    ) -> Call:
        inputs = [(name, local_part(tensor)) for name, tensor in inputs]
        main = main_input(inputs)
        assert main is not None
        shapes = tuple([tuple(x.shape) for _, x in inputs])
        call = Call(id(callee), tuple(main.shape), shapes, items)
        call.takes_activations = main.requires_grad and main.is_leaf
        call.is_embedding = isinstance(callee, nn.Embedding)
        call.has_the_last_input = has_the_last_input
        counter = self._state_of(callee).counter
        if texts := counter.texts(inputs):
            call.tokens, call.positions = counter.count(texts), sum(x.positions for x in texts)
            call.sequences = packed_sequences(dict(inputs)) if call.shape[0] == 1 else None
            if self.read_later and isinstance(call.tokens, Tensor):
                call.tokens = self.read_later(call.tokens)
            if self.read_later and call.sequences is not None:
                call.sequences = self.read_later(call.sequences)
        if self._events.is_inspecting:
            call.checksum = checksum(main) if self._events.takes_values else None
            self.to_learn.append((counter, texts))
        return call

    def _inner_layer(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self._running_call:
            try:
                self._note_layer(self._running_call, layer, args, kwargs)
            except Exception as error:
                self._events.fail(error)

    def _note_layer(self, pending: _Pending, layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if not isinstance(layer, nn.Embedding):
            pending.inner_batch = pending.inner_batch or batch_of(layer, args, kwargs)
        elif self._events.is_inspecting and args:
            with suppress(Exception):
                self._state_of(pending.callee()).counter.note_embedded(
                    args[0], layer.num_embeddings
                )

    def _hook(self, pending: _Pending, output: Any) -> None:
        hook = partial(self._count_call, pending)
        try:
            tensors = [x for _, x in named_tensors(output) if x.grad_fn is not None]
            for tensor in tensors[:_OUTPUTS_HOOKED] + tensors[_OUTPUTS_HOOKED:][-_OUTPUTS_HOOKED:]:
                # A view that is changed in place gets a new history, without the hook.
                node = base_of(tensor).grad_fn or tensor.grad_fn
                node.register_prehook(hook)  # type: ignore[union-attr]
        except Exception as error:
            raise_if_from_a_signal(error)

    def _count_call(self, pending: _Pending, _gradients: object = None) -> None:
        if pending.is_counted:
            return
        pending.is_counted = True
        try:
            if isinstance(callee := pending.callee(), nn.Module):
                self.trained.add(callee)
            self._events.emit(partial(self._add_call, pending))
        except Exception as error:
            self._events.fail(error)

    def _add_call(self, pending: _Pending) -> None:
        call = pending.describe()
        call.inner_batch, call.backward = pending.inner_batch, self._events.backwards
        if len(calls := self._events.step.calls) < MAX_KEPT:
            calls.append(call)


def _same(call: Call) -> Call:
    return call
