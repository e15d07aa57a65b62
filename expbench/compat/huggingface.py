"""Private state of transformers."""

import copy
from typing import Any

from torch import nn


def model_class(auto_class: Any, config: Any) -> Any:
    """The class that an AutoModel would build for this config, or None if it has none."""
    mapping = auto_class._model_mapping
    return mapping[type(config)] if type(config) in mapping else None  # noqa: SIM401


def mark_uninitialized(model: nn.Module) -> None:
    """Clears the flags that make transformers skip modules it has initialized, even on meta."""
    for module in model.modules():
        for holder in (module, *module.parameters(recurse=False)):
            vars(holder).pop("_is_hf_initialized", None)


def built_from_config(
    cls: Any, config: Any, dtype: Any, attention: str | None, arguments: dict[str, Any]
) -> Any:
    """The model that `cls.from_pretrained` would give, before it loads any weights."""
    options = {"attn_implementation": attention} if attention else {}
    if dtype != "auto":
        options["torch_dtype"] = dtype  # the name that transformers 4 and 5 both take
    return cls._from_config(copy.deepcopy(config), **options, **arguments)
