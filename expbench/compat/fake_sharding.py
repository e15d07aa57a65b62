"""DDP and FSDP that only call their module, with the private state that libraries read of them."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def make_ddp_pass_through() -> None:
    ddp: Any = DistributedDataParallel
    ddp.forward = lambda wrapper, *args, **kwargs: wrapper.module(*args, **kwargs)
    ddp._set_static_graph = _nothing


def initialize_ddp(ddp: Any, given: dict[str, Any], group: Any) -> None:
    ddp.module, ddp.process_group, ddp.device_ids = given["module"], group, given["device_ids"]
    ddp.require_backward_grad_sync = ddp.require_forward_param_sync = True
    ddp.find_unused_parameters, ddp.static_graph = False, given["static_graph"]
    ddp._use_python_reducer, ddp.device = False, torch.device("cpu")


def make_fsdp1_pass_through(fsdp: Any) -> None:
    def clip_grad_norm_(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        return nn.utils.clip_grad_norm_(wrapper.parameters(), *args, **kwargs)

    fsdp.forward = lambda wrapper, *args, **kwargs: wrapper.module(*args, **kwargs)
    fsdp.clip_grad_norm_, fsdp.no_sync = clip_grad_norm_, DistributedDataParallel.no_sync
    fsdp.apply = nn.Module.apply
    fsdp.fsdp_modules = staticmethod(_fsdp1_units)
    fsdp.set_state_dict_type = staticmethod(_nothing)
    fsdp.summon_full_params = fsdp.state_dict_type = staticmethod(_no_context)


def initialize_fsdp1(wrapper: Any, given: dict[str, Any]) -> None:
    wrapper._fsdp_wrapped_module, wrapper._handle = given["module"], None
    wrapper.training_state, wrapper._use_orig_params = None, True
    wrapper.mixed_precision, wrapper.require_backward_grad_sync = given["mixed_precision"], True


def _fsdp1_units(module: nn.Module, root_only: bool = False) -> list[Any]:
    """accelerate casts each unit's flat parameter to fp32. Here that is each trained parameter."""
    if not _is_called_by_accelerate():
        return []
    return [
        SimpleNamespace(
            _has_params=True, _flat_param=_named(x, name), module=module, _handle=SimpleNamespace()
        )
        for name, x in module.named_parameters()
    ]


def _named(parameter: Any, name: str) -> Any:
    parameter._fqns = (name,)
    return parameter


def _is_called_by_accelerate() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_globals is globals():
        frame = frame.f_back
    return frame is not None and frame.f_globals["__name__"] == "accelerate.accelerator"


@contextmanager
def _no_context(*args: Any, **kwargs: Any) -> Iterator[None]:
    yield


def make_fsdp2_unit(module: nn.Module, unit_class: Any) -> None:
    """As fully_shard does, it makes the module an FSDPModule. Its settings all do nothing."""
    module.__class__ = _unit_class(module.__class__, unit_class)  # type: ignore[arg-type]


@cache
def _unit_class(kind: type, unit_class: Any) -> type:
    methods = (name for name in vars(unit_class) if not name.startswith("_"))
    members = dict.fromkeys(methods, _nothing) | {"_apply": nn.Module._apply}
    members["set_requires_gradient_sync"] = _set_gradient_sync
    return type(f"FSDP{kind.__name__}", (unit_class, kind), members)


def _set_gradient_sync(unit: Any, requires_gradient_sync: bool, **options: Any) -> None:
    unit.require_backward_grad_sync = requires_gradient_sync  # as DDP names it


def skip_broadcast_of_weights(accelerate_utilities: Any) -> None:
    """accelerate would distribute rank 0's weights into DTensors, of which there are none."""
    accelerate_utilities.fsdp2_load_full_state_dict = lambda accelerator, model, *a, **k: model
