"""The adapter for a user's own factory."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from expbench.compat.operators import without_redefining_operators
from expbench.config.references import load_reference
from expbench.config.schema import Job
from expbench.models import lightning
from expbench.models.batches import GlobalBatch
from expbench.models.huggingface import parameters_on_meta
from expbench.models.nested import tensors_in
from expbench.models.workload import Workload, WorkloadError, check_fields


def build(job: Job) -> Workload:
    assert job.model.factory is not None
    factory = load_reference(job.model.factory)
    where = _locate(factory, job.model.factory)
    make = partial(_call, factory, where, job.model.args)

    match made := make(job.global_batch_size):
        case Workload(module=nn.Module()) if made.batch is None or callable(made.batch):
            workload = made
        case (nn.Module() as module, Tensor() | tuple() | list() | Mapping() as inputs):
            if not takes_batch_size(factory):
                raise WorkloadError(f"{where} returns a batch, so it must take batch_size.")
            workload = Workload(module, GlobalBatch(inputs, remake=partial(_inputs, make)))
        case nn.Module() if lightning.is_lightning(made):
            workload = lightning.with_its_own_data(made)
        case _:
            raise WorkloadError(
                f"{where} returned {_describe(made)}. Return (module, inputs), where inputs is a "
                "tensor, tuple or dict, or an expbench.Workload with a batch function or a dataset."
            )
    check_fields(workload)
    if lightning.is_lightning(workload.module) and not (workload.loss or workload.step):
        return lightning.adapted(workload, job)
    return workload


def _call(factory: Callable[..., Any], where: str, args: Mapping[str, Any], size: int) -> Any:
    arguments = {"batch_size": size} if takes_batch_size(factory) else {}
    if has_target(args):
        from hydra.utils import instantiate

        return instantiate({"_target_": factory, "_convert_": "all", **args, **arguments})
    try:
        inspect.signature(factory).bind(**arguments, **args)
    except TypeError as error:
        raise WorkloadError(
            f"{where} cannot be called with {', '.join([*arguments, *args]) or 'no arguments'}: "
            f"{error}. It is given batch_size and the keys of model.args."
        ) from None
    return factory(**arguments, **args)


def has_target(value: Any) -> bool:
    """Whether there is anything for Hydra to instantiate."""
    if isinstance(value, Mapping):
        return bool({"_target_", "_args_", "_convert_"} & value.keys()) or has_target(
            [*value.values()]
        )
    return isinstance(value, list) and any(map(has_target, value))


def takes_batch_size(factory: Callable[..., Any]) -> bool:
    parameters = inspect.signature(factory).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return "batch_size" in parameters or (takes_any and not inspect.isclass(factory))


@without_redefining_operators()
def _inputs(make: Callable[[int], Any], size: int) -> tuple[Any, None]:
    """Calls the factory for its inputs alone, without allocating a second model if it can."""
    with suppress(Exception), parameters_on_meta():
        _, inputs = make(size)
        if not any(tensor.is_meta for tensor in tensors_in(inputs)):
            return inputs, None
    return make(size)[1], None


def _locate(factory: Callable[..., Any], reference: str) -> str:
    code = getattr(inspect.unwrap(factory), "__code__", None)
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})" if code else reference


def _describe(value: Any) -> str:
    if isinstance(value, Workload):
        return f"Workload({_describe(value.module)}, {_describe(value.batch)})"
    if isinstance(value, tuple):
        return f"({', '.join(type(item).__name__ for item in value)})"
    return "None" if value is None else type(value).__name__
