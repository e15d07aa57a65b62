"""The parallel styles that torch lacks."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.parallel import ParallelStyle


@dataclass
class SharedInput(ParallelStyle):
    """For a module whose input feeds only its colwise layers: one collective serves them all."""

    source: Placement

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        convert_first_input(module, lambda hidden: _replicated(hidden, self.source, device_mesh))
        return module


class Gpt2Attention(SharedInput):
    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        module.split_size //= device_mesh.size()
        return super()._apply(module, device_mesh)


@dataclass
class Conv1DColwise(ParallelStyle):
    """transformers' Conv1D is a Linear with its weight transposed.

    GPT-2's packs query, key and value side by side, and a rank needs its own heads of each.
    """

    source: Placement
    packed: int = 1

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        for name in ("weight", "bias"):
            _split(module, name, lambda p: p.unflatten(-1, (self.packed, -1)), -1, device_mesh)

        def forward(layer: Any, hidden: Tensor) -> Tensor:
            hidden = _replicated(hidden, self.source, device_mesh).to_local(
                grad_placements=[Partial()]
            )
            weight, bias = layer.weight.to_local().flatten(1), layer.bias.to_local().flatten()
            return nn.functional.linear(hidden, weight.T, bias)

        module.forward = MethodType(forward, module)
        return module


@dataclass
class Conv1DRowwise(ParallelStyle):
    target: Placement

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        _split(module, "weight", lambda p: p, 0, device_mesh)
        _split(module, "bias", lambda p: p, None, device_mesh)

        def forward(layer: Any, hidden: Tensor) -> Tensor:
            share = DTensor.from_local(hidden @ layer.weight.to_local(), device_mesh, [Partial()])
            total = share.redistribute(placements=[self.target])
            return (total + layer.bias.to(total.dtype)).to_local()

        module.forward = MethodType(forward, module)
        return module


def convert_first_input(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (convert(args[0]), *args[1:]), kwargs
        name = next(name for name, value in kwargs.items() if isinstance(value, Tensor))
        return args, {**kwargs, name: convert(kwargs[name])}

    module.register_forward_pre_hook(hook, with_kwargs=True)


def _replicated(hidden: Tensor, source: Placement, mesh: DeviceMesh) -> DTensor:
    if not isinstance(hidden, DTensor):
        hidden = DTensor.from_local(hidden, mesh, [source], run_check=False)
    return hidden.redistribute(placements=[Replicate()])


def _split(
    module: nn.Module,
    name: str,
    reshape: Callable[[Tensor], Tensor],
    dim: int | None,
    mesh: DeviceMesh,
) -> None:
    old = module.get_parameter(name)
    shaped = reshape(old.detach())
    placement = Replicate() if dim is None else Shard(dim % shaped.ndim)
    spread = distribute_tensor(shaped, mesh, [placement], src_data_rank=None)
    module.register_parameter(name, nn.Parameter(spread, old.requires_grad))
