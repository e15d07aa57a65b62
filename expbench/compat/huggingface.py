"""Private state of transformers."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

from torch import nn


def model_class(auto_class: Any, config: Any) -> Any:
    """The class that an AutoModel would build for this config, or None if it has none."""
    mapping = auto_class._model_mapping
    return mapping[type(config)] if type(config) in mapping else None  # noqa: SIM401


def masks_without_values() -> AbstractContextManager[object]:
    """Makes transformers build its masks as it does when traced, without reading any tensor."""
    masking = sys.modules.get("transformers.masking_utils")
    return mock.patch.object(masking, "is_tracing", lambda *_: True) if masking else nullcontext()


def mark_uninitialized(model: nn.Module) -> None:
    """Clears the flags that make transformers skip modules it has initialized, even on meta."""
    for module in model.modules():
        for holder in (module, *module.parameters(recurse=False)):
            vars(holder).pop("_is_hf_initialized", None)
