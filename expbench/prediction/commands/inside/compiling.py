"""Noting what a script compiles. It runs eagerly, and the driver fuses the recorded operators."""

from collections.abc import Collection
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from expbench.script.imports import after_import


class CompileCalls:
    def __init__(self) -> None:
        self.functions: set[str] = set()  # compiled ones that have run, and are not modules
        self.is_in_function = False
        self.modules: list[nn.Module] = []
        self._options: dict[str, Any] = {}
        self._compile = torch.compile
        torch.compile = wraps(torch.compile)(partial(self._note))
        after_import("torch._dynamo", lambda dynamo: torch.compiler.set_stance("force_eager"))

    def settings(
        self, trained: set[Tensor], blocks: Collection[nn.Module], is_whole: bool
    ) -> dict[str, Any]:
        """`is_whole`: whether a model was called inside a compiled function."""
        compiled = [trained.intersection(module.parameters()) for module in self.modules]
        in_blocks = trained.intersection(x for block in blocks for x in block.parameters())
        is_whole |= any(weights >= (in_blocks or trained) for weights in compiled)
        if not (is_whole or (in_blocks and in_blocks <= set().union(*compiled))):
            return {}
        backend = self._options.get("backend", "inductor")
        return {
            "compiler.backend": backend if isinstance(backend, str) else "eager",
            "compiler.mode": self._options.get("mode") or "default",
            "compiler.scope": "model" if is_whole else "blocks",
        }

    def _note(self, model: Any = None, **options: Any) -> Any:
        if model is None:
            return partial(self._note, **options)
        if options.get("disable"):
            return model
        owner = getattr(model, "__self__", model)  # Module.compile passes a method
        if isinstance(owner, nn.Module):
            self.modules.append(owner)
            self._options = options
            # An OptimizedModule, since the script may look inside it.
            return self._compile(model, backend="eager") if owner is model else model

        @wraps(model)
        def run(*args: Any, **kwargs: Any) -> Any:
            self.functions.add(getattr(model, "__name__", repr(model)))
            was_inside, self.is_in_function = self.is_in_function, True
            try:
                return model(*args, **kwargs)
            finally:
                self.is_in_function = was_inside

        return run
