"""The models that a script calls, and their parameters as the simulator needs them."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from expbench.compat.weightless import FakeTensor
from expbench.measure.optimizers import optimizer_state, parameters_of
from expbench.models.nested import tensors_in
from expbench.models.repeated_blocks import owning_their_parameters, repeated_names
from expbench.prediction.commands.inside.script import FakeScript
from expbench.prediction.commands.inside.shortcuts import Shortcuts
from expbench.prediction.events import Parameter
from expbench.prediction.recording.segments import trained_layers
from expbench.prediction.recording.watchers import Watchers
from expbench.script.changes.hooks import change_arguments


class Models:
    def __init__(self, script: FakeScript, shortcuts: Shortcuts) -> None:
        self._tracer, self._tensors, self._wrappers = script.tracer, script.tensors, script.wrappers
        self._is_gpu, self._shortcuts = script.is_gpu, shortcuts
        self.watchers, self._watching = Watchers(script.tracer), ExitStack()
        self.called: list[nn.Module] = []
        self.blocks: list[nn.Module] = []
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        self.parameters: dict[Tensor, Parameter] = {}
        self._names: dict[Tensor, str] = {}
        self._stored_dtypes: dict[Tensor, torch.dtype] = {}  # of FSDP's weights
        self._seen: WeakSet[nn.Module] = WeakSet()
        change_arguments(Optimizer, lambda given: self.optimizers.add(given["self"]))

    def optimized_weights(self) -> list[nn.Parameter]:
        return parameters_of(list(self.optimizers))

    def is_trained(self, model: nn.Module) -> bool:
        return not set(self.optimized_weights()).isdisjoint(model.parameters())

    def prepare(self, model: nn.Module) -> None:
        """Called before each outermost call."""
        self._cast_as_fsdp_gathers()
        if model in self._seen:
            return
        # Under a parent, so that a model that is a single layer also has a name.
        label = str(len(self.called))
        parent, names = nn.ModuleDict({label: model}), list(repeated_names(model))
        names = [f"{label}.{name}" for name in owning_their_parameters(model, names)]
        new = [
            x
            for x in trained_layers(parent, names, frozen=True)
            if parent.get_submodule(x) not in self._seen
        ]
        self._tracer.log.watch(parent, new, names)
        blocks = [parent.get_submodule(name) for name in names if name in new]
        self._shortcuts.watch(blocks)
        self.called.append(model)
        self.blocks += blocks
        self._watching.close()
        self.watchers = Watchers(self._tracer, *self.called, is_gpu=self._is_gpu)
        self._watching.enter_context(self.watchers.watching())
        self._seen.update(model.modules())
        for name, weight in parent.named_parameters():
            self._names.setdefault(weight, name)
        if self._tracer.log.is_step:
            self.register_parameters()

    def register_parameters(self) -> None:
        """Those of DDP or FSDP, or else of all models. The rest, as a teacher's, stay whole."""
        tracer, trained = self._tracer, dict.fromkeys(self.optimized_weights())
        owners = self._wrappers.modules or self.called
        for weight in (*(x for owner in owners for x in owner.parameters()), *trained):
            if weight in self.parameters:
                continue
            self.parameters[weight] = parameter = Parameter(
                self._names.get(weight, f"parameter {len(self.parameters)}"),
                weight.numel(),
                self._stored_dtypes.get(weight, weight.dtype).itemsize,
                weight.element_size(),
                trains=weight.requires_grad and weight in trained,
            )
            tracer.log.parameters[tracer.number_of(weight)] = parameter
            if parameter.trains:
                weight.register_post_accumulate_grad_hook(partial(self._on_gradient, parameter))

    def restore_dtypes(self) -> None:
        """For the optimizer, which updates FSDP's shards."""
        for weight, dtype in self._stored_dtypes.items():
            if dtype == weight.dtype:
                continue
            has_gradient, weight.grad = weight.grad is not None, None
            weight.data = self._tensors.fake_like(weight, dtype)
            weight.grad = self._tensors.fake_like(weight) if has_gradient else None
            for optimizer in self.optimizers:
                optimizer.state.pop(weight, None)

    def other_storages(self) -> dict[int, int]:
        """The bytes of all that is on the device beside the parameters and their training state."""
        on_device: Iterable[Tensor] = _all_tensors()
        if self._is_gpu:
            buffers = [x for model in self.called for x in model.buffers()]
            fakes = [x for x in on_device if isinstance(x, FakeTensor)]
            on_device = [*buffers, *fakes, *self._tensors.on_gpu]
        number_of = self._tracer.number_of
        found = {number_of(x): x.untyped_storage().nbytes() for x in on_device}
        found |= self._tracer.log.live
        gradients = [x.grad for x in self.parameters if x.grad is not None]
        state = tensors_in(optimizer_state(list(self.optimizers)))
        for tensor in (*self.parameters, *gradients, *state):
            found.pop(number_of(tensor), None)
        return found

    def _cast_as_fsdp_gathers(self) -> None:
        """A weight belongs to the innermost unit that holds it."""
        while self._wrappers.dtypes:
            unit = next(iter(self._wrappers.dtypes))
            dtype = self._wrappers.dtypes.pop(unit)
            for weight in unit.parameters():
                if weight.is_floating_point() and weight not in self._stored_dtypes:
                    self._stored_dtypes[weight] = weight.dtype
                    weight.data = self._tensors.fake_like(weight, dtype)

    def _on_gradient(self, parameter: Parameter, weight: Tensor) -> None:
        if self._tracer.log.is_step:
            self._tracer.log.add_gradient(parameter)


def _all_tensors() -> Iterator[Tensor]:
    everything: list[Any] = gc.get_objects()
    plain = (x for x in everything if type(x) in (Tensor, FakeTensor, nn.Parameter))
    return (x for x in plain if x.layout == torch.strided and not x.is_meta)
