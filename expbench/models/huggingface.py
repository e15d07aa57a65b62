"""Building a transformers model without allocating its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Unlike `torch.device("meta")`, this keeps buffers, which models compute as they are built."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:  # being tied, so it must stay the same object
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    handle = nn.modules.module.register_module_parameter_registration_hook(to_meta)
    try:
        yield
    finally:
        handle.remove()


def init_weights(model: Any) -> None:
    """The model's own initialisation, which transformers takes as done once it has been built."""
    for module in model.modules():
        for holder in (module, *module.parameters(recurse=False)):
            vars(holder).pop("_is_hf_initialized", None)
    # Zeroing the padding row is lost on a sharded table; leave it random under every parallelism.
    tables = {m: m.padding_idx for m in model.modules() if isinstance(m, nn.Embedding)}
    for table in tables:
        table.padding_idx = None
    model.initialize_weights()
    for table, padding_idx in tables.items():
        table.padding_idx = padding_idx
