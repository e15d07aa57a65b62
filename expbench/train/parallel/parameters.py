"""Handling parameters that may be sharded, or tied to one another."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.func import functional_call
from torch.optim import Optimizer

Value = TypeVar("Value")

# DTensor first plans a foreach or fused operator in time quadratic in the number of its tensors.
_MANY_DTENSORS, _PART_OF_MANY = 1024, 64


def local_part(tensor: Tensor) -> Tensor:
    detached = tensor.detach()
    return detached.to_local() if isinstance(detached, DTensor) else detached


def full_tensor(tensor: Tensor) -> Tensor:
    """The unsharded tensor. This runs a collective if the tensor is sharded."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shaped_like(parameter: Tensor, values: Tensor) -> Tensor:
    """`values` stand for this rank's part of the parameter, which may be a DTensor."""
    values = values.view(local_part(parameter).shape)
    if not isinstance(parameter, DTensor):
        return values
    layout = parameter.device_mesh, parameter.placements
    return DTensor.from_local(values, *layout, shape=parameter.shape, stride=parameter.stride())


def by_mesh(parameters: Iterable[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Groups parameters by device mesh, because a foreach or fused kernel cannot mix meshes."""
    groups = defaultdict(list)
    for parameter in parameters:
        groups[parameter.device_mesh if isinstance(parameter, DTensor) else None].append(parameter)
    parts = []
    for mesh, group in groups.items():
        size = _PART_OF_MANY if mesh is not None and len(group) > _MANY_DTENSORS else len(group)
        parts += [group[start : start + size] for start in range(0, len(group), size)]
    return parts


def split_groups_by_mesh(optimizer: Optimizer) -> None:
    optimizer.param_groups = [
        group | {"params": same_mesh}
        for group in optimizer.param_groups
        for same_mesh in by_mesh(group["params"])
    ]


def holders_of_parameters(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if any(True for _ in module.parameters(False))]


def aliases(model: nn.Module) -> list[list[str]]:
    """All the names of each parameter; a tied one has several."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    return list(names.values())


def first_names(model: nn.Module) -> dict[str, str]:
    """Maps every parameter name to that parameter's first name, which identifies tied weights."""
    return {name: names[0] for names in aliases(model) for name in names}


def set_parameter(model: nn.Module, name: str, parameter: nn.Parameter) -> None:
    parent, _, attribute = name.rpartition(".")
    model.get_submodule(parent).register_parameter(attribute, parameter)


def replace_parameters(model: nn.Module, convert: Callable[[Tensor], Tensor | None]) -> None:
    """Tied parameters stay tied. Where `convert` returns None, the parameter is left alone."""
    for names in aliases(model):
        old = model.get_parameter(names[0])
        if (converted := convert(old.detach())) is not None:
            new = nn.Parameter(converted, old.requires_grad)
            for name in names:
                set_parameter(model, name, new)


def call_with(
    model: nn.Module, tensors: Mapping[str, Tensor], function: Callable[[], Value]
) -> Value:
    """Runs `function` with these tensors in place of the model's parameters and buffers."""
    substitutes = {f"model.{name}": tensor for name, tensor in tensors.items()}
    return functional_call(_Caller(model), substitutes, (function,))


class _Caller(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()
