"""A copy of the model on the meta device, which can still be run after the original is sharded."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from expbench.compat.dispatch import ObservingMode
from expbench.compat.operators import ITEM
from expbench.launch.context import RankContext
from expbench.measure.meters.base import Meter
from expbench.measure.meters.replay import Replay
from expbench.models.batches import Batch
from expbench.models.emulated_grouped import AnyGroupedMatmul
from expbench.models.nested import map_tensors, tensors_in
from expbench.models.workload import Workload, call
from expbench.train.engine.precision import any_attention_backend, place, storage_dtype
from expbench.train.engine.step import TrainStep

COPY_FIX = "Make the model work after copy.deepcopy."

Value = TypeVar("Value")
Forward = Callable[[], Tensor]  # returns the loss of one microbatch


class MetaModel:
    def __init__(self, model: nn.Module) -> None:
        self._model: nn.Module | Exception
        try:
            self._model = _copy(model, lambda p: torch.empty_like(p, device="meta"), Tensor.detach)
        except Exception as error:  # a user's model may hold anything, such as a lock
            self._model = error

    def examine(
        self,
        analyze: Callable[[nn.Module, Forward], Value],
        step: TrainStep,
        device: torch.device,
        batch: Batch,
    ) -> Value:
        if isinstance(self._model, Exception):
            raise self._model
        with torch.compiler.set_stance("force_eager"), any_attention_backend():
            try:
                with AnyGroupedMatmul(), _ConstantsFromCpu(), _KnownValues():
                    return analyze(*_instantiate(torch.device("meta"), self._model, step, batch))
            except Exception:  # data-dependent control flow needs real tensors
                return analyze(*_instantiate(device, self._model, step, batch))


class MetaModelMeter(Meter[TrainStep]):
    """Measures something that needs no weights and is the same for every rank and launch."""

    @classmethod
    def is_wanted(cls, context: RankContext) -> bool:
        return context.is_first_launch and context.rank == 0

    def before_parallelism(self, workload: Workload) -> None:
        self.meta_model = MetaModel(workload.module)


def values_of(tensor: Tensor) -> Tensor | None:
    """Within `MetaModel.examine`, even a meta tensor has values if it depends on no weight."""
    if not tensor.is_meta:
        return tensor
    return _KnownValues.running[-1].values(tensor) if _KnownValues.running else None


class _KnownValues(ObservingMode):
    """Lets a model on the meta device branch on its inputs, its masks and its positions."""

    running: ClassVar[list[Replay]] = []

    def __enter__(self) -> Any:
        self._replay = Replay()
        self.running.append(self._replay)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self.running.pop()
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is ITEM and (values := values_of(args[0])) is not None:
            return values.item()
        output = func(*args, **kwargs)
        if hasattr(func, "overloadpacket") and not types:
            self._replay.note(func, args, kwargs, output)
        return output


class _ConstantsFromCpu(TorchFunctionMode):
    """On the meta device, torch.tensor drops its values before any operator sees them."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_constant = func in (torch.tensor, torch.as_tensor) and not tensors_in(args)
        if is_constant and str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs | {"device": "cpu"}).to("meta")
        return func(*args, **kwargs)


def _instantiate(
    device: torch.device, template: nn.Module, step: TrainStep, batch: Batch
) -> tuple[nn.Module, Forward]:
    def move(tensor: Tensor) -> Tensor:
        if tensor.is_meta and device.type != "meta":
            dummy = torch.zeros_like(tensor, device=device)
            return dummy.uniform_(0, 0.02) if dummy.is_floating_point() else dummy
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    model = _copy(template, move, move)
    inputs, targets = map_tensors(move, place(batch, torch.device("cpu"), storage_dtype(step.job)))
    return model, lambda: step.workload.loss_of(call(model, inputs), targets)


def _copy(
    model: nn.Module, parameter: Callable[[Tensor], Tensor], buffer: Callable[[Tensor], Tensor]
) -> nn.Module:
    memo: dict[int, Any] = {id(tensor): buffer(tensor) for tensor in model.buffers()}
    for tensor in model.parameters():
        memo[id(tensor)] = nn.Parameter(parameter(tensor), tensor.requires_grad)
    return copy.deepcopy(model, memo)
