"""Building a transformers model without allocating its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from expbench.compat.huggingface import mark_uninitialized


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Moves each new parameter to the meta device.

    Unlike `torch.device("meta")`, this keeps the buffers that models compute in `__init__`.
    """

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        # One that is being tied must stay the same object, and a lazy one has no shape yet.
        if parameter.is_meta or is_lazy(parameter):
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    handle = nn.modules.module.register_module_parameter_registration_hook(to_meta)
    try:
        yield
    finally:
        handle.remove()


def init_weights(model: Any) -> None:
    """Runs a transformers model's own initialization again."""
    mark_uninitialized(model)
    # Zeroing the padding row has no effect on a sharded embedding, so leave the row random under
    # every parallelism.
    tables = {m: m.padding_idx for m in model.modules() if isinstance(m, nn.Embedding)}
    for table in tables:
        table.padding_idx = None
    model.initialize_weights()
    for table, padding_idx in tables.items():
        table.padding_idx = padding_idx
