"""Private state of tensors, modules, DDP and FSDP1."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def version_of(tensor: Tensor) -> int:
    """A counter that every in-place operation increases."""
    return tensor._version


def inner_tensors(tensor: Any) -> list[Tensor]:
    """The plain tensors that hold the data of a subclass, such as a DTensor or a float8 weight."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [inner for part in parts if isinstance(part, Tensor) for inner in inner_tensors(part)]


def stored_parameter(module: nn.Module, name: str) -> Any:
    """Reads a parameter directly, bypassing any property of that name on the module's class."""
    return module._parameters[name]


def reset_method(module: nn.Module) -> Callable[[], object] | None:
    """The method that initializes a module's own parameters. MultiheadAttention's is private."""
    methods = (getattr(module, name, None) for name in ("reset_parameters", "_reset_parameters"))
    return next(filter(callable, methods), None)


def copy_with_child(module: nn.Module, name: str, child: nn.Module) -> nn.Module:
    """A shallow copy with one child replaced. It shares the other children and its parameters."""
    copied = copy.copy(module)
    copied._modules = module._modules | {name: child}
    return copied


def ddp_bucket_bytes(model: DistributedDataParallel) -> list[int]:
    """The current bucket sizes. DDP starts with a guess and rebuilds them after the first step."""
    logged = model._get_ddp_logging_data()
    sizes = logged.get("rebuilt_bucket_sizes") or logged["bucket_sizes"]
    return [int(size) for size in sizes.split(",")]


def make_fsdp_root(model: Any) -> None:
    """FSDP2 otherwise takes the first unit that is called for the root, and refuses its parent."""
    model._get_fsdp_state()._lazy_init()


def without_fsdp1_wrappers(parameter_name: str) -> str:
    return parameter_name.replace("_fsdp_wrapped_module.", "")
