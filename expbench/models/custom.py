"""The adapter for a user's own factory."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from expbench.config.references import load_reference
from expbench.config.schema import Job
from expbench.models.batches import GlobalBatch
from expbench.models.workload import Workload, WorkloadError


def build(job: Job) -> Workload:
    assert job.model.factory is not None
    factory = load_reference(job.model.factory)
    where = _locate(factory, job.model.factory)
    arguments = {"batch_size": job.global_batch_size, **job.model.args}
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise WorkloadError(
            f"{where} cannot be called with {', '.join(arguments)}: {error}. "
            "It is given batch_size and the keys of model.args."
        ) from None

    match made := factory(**arguments):
        case Workload(module=nn.Module()) if callable(made.batch):
            return made
        case (nn.Module() as module, Tensor() | tuple() | list() | Mapping() as inputs):
            return Workload(module, GlobalBatch(inputs))
    raise WorkloadError(
        f"{where} returned {_describe(made)}. Return (module, inputs), where inputs is a tensor, "
        "tuple or dict, or an expbench.Workload with a module and a batch function."
    )


def _locate(factory: Callable[..., Any], reference: str) -> str:
    code = getattr(inspect.unwrap(factory), "__code__", None)
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})" if code else reference


def _describe(value: Any) -> str:
    if isinstance(value, Workload):
        return f"Workload({_describe(value.module)}, {_describe(value.batch)})"
    if isinstance(value, tuple):
        return f"({', '.join(type(item).__name__ for item in value)})"
    return "None" if value is None else type(value).__name__
