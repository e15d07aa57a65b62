"""Activation checkpointing: turning a script's own off, or checkpointing its blocks."""

from functools import partial
from typing import Any

import torch.utils.checkpoint
from torch import nn

from expbench.compat.script_changes import hide_checkpoint_from_compiler, wrap_call
from expbench.config.limits import SELECTIVE
from expbench.models.repeated_blocks import repeated_blocks
from expbench.script.changes.base import Change, Script
from expbench.script.changes.hooks import for_each_model

CHECKPOINT_OPTIONS = (
    "use_reentrant",
    "preserve_rng_state",
    "context_fn",
    "determinism_check",
    "debug",
    "early_stop",
)


def turn_off_checkpointing() -> None:
    """Keeps activations instead of recomputing them, which takes more memory."""
    # Under torch's name, so that a pickled model that holds it loads in the untouched script.
    call_directly.__module__, call_directly.__qualname__ = "torch.utils.checkpoint", "checkpoint"
    torch.utils.checkpoint.checkpoint = call_directly
    hide_checkpoint_from_compiler()


def call_directly(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **{k: v for k, v in kwargs.items() if k not in CHECKPOINT_OPTIONS})


def checkpoint_blocks(every: int, **options: Any) -> None:
    """Recomputes every nth repeated block in backward."""
    checkpoint = partial(torch.utils.checkpoint.checkpoint, use_reentrant=False, **options)

    def wrap_blocks(model: nn.Module) -> None:
        for block in repeated_blocks(model)[::every]:
            wrap_call(block, lambda call: partial(checkpoint, call))

    for_each_model(wrap_blocks)


def checkpoint_selectively(policy: Any, every: int) -> None:
    """Recomputes every block in backward, except for its attention and every nth matmul."""
    checkpoint_blocks(1, context_fn=partial(policy, every))


class Checkpointing(Change):
    key, place = "parallelism.checkpointing", "checkpoint"

    def call(self) -> partial[Any]:
        if self.value in SELECTIVE:
            from expbench.train.parallel.checkpointing import keep_matmuls  # needs torch 2.4

            return partial(checkpoint_selectively, keep_matmuls, SELECTIVE[self.value])
        return (
            partial(checkpoint_blocks, self.value)
            if self.value
            else partial(turn_off_checkpointing)
        )

    def apply(self) -> None:
        if self.value in SELECTIVE:
            from expbench.compat.ranges import hide_ranges_from_selective_checkpoints

            hide_ranges_from_selective_checkpoints()
        super().apply()

    def current(self, script: Script) -> object:
        if not script.recomputes:
            return "off"
        return self.asked if self.is_applied and self.value else "all"

    def obstacle(self, script: Script) -> str | None:
        if not self.value:
            return None
        if script.recomputes:
            return "it chooses what to checkpoint itself"
        blocks = [block for model in script.models for block in repeated_blocks(model)]
        if script.models and not blocks:
            return "its model has no repeated blocks"
        if any(getattr(x, "track_running_stats", False) for each in blocks for x in each.modules()):
            return "recomputing a BatchNorm would update its running statistics twice"
        compiler = self.job.compiler
        is_compiled_whole = "compiler" in self.job.script.changes and compiler.scope == "model"
        if script.has_compiled or (compiler.backend and is_compiled_whole):
            return "a model that is compiled whole hides its blocks: use compiler.scope=blocks"
        return script.why_calls_cannot_be_wrapped()

    def edit(self, script: Script) -> str:
        if not self.value:
            return "turn off activation checkpointing"
        return "call the blocks through `torch.utils.checkpoint.checkpoint`"

    def flags(self) -> dict[str, str]:
        flag = {0: "false", 1: "true"}.get(self.value)
        return {"transformers": f"--gradient_checkpointing {flag}"} if flag else {}
