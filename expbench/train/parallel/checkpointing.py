"""Activation checkpointing of a model's blocks."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from expbench.compat.ranges import hide_ranges_from_selective_checkpoints

# Matmuls and attention, the collectives that would otherwise be repeated after them, and the
# maximum from which float8 takes its scale.
_KEPT = re.compile(
    r"aten\.(mm|addmm|bmm|baddbmm|convolution|_scaled_mm|max(?=\.default)|_scaled_dot_product_\w+)\."
    r"|\w+\._?grouped_mm|flex_attention"
    r"|_c10d_functional\.(all_reduce|reduce_scatter_tensor|all_to_all_single)\."
)
_LINEAR = re.compile(r"aten\.(mm|addmm|_scaled_mm)\.")


def apply_checkpointing(model: nn.Module, blocks: Sequence[str], selective: int = 0) -> None:
    """`model` may be a pipeline stage, which has only some of the blocks.

    If `selective` is n, the output of every nth matmul is saved.
    """
    modules = dict(model.named_modules())
    options: dict[str, Any] = {}
    if selective:
        hide_ranges_from_selective_checkpoints()
        options["context_fn"] = partial(keep_matmuls, selective)
    for name in blocks:
        if (block := modules.get(name)) is not None:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, **options)


def keep_matmuls(every: int = 1) -> Any:
    """Of a block's linear layers, the first and then every nth keep their outputs."""
    linears_seen = Counter[bool]()  # in forward, and in its recomputation

    def policy(context: Any, operator: Any, *_: Any, **__: Any) -> CheckpointPolicy:
        is_kept, is_linear = _kind_of(operator)
        if is_linear:
            is_kept = linears_seen[context.is_recompute] % every == 0
            linears_seen[context.is_recompute] += 1
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


@cache
def _kind_of(operator: Any) -> tuple[bool, bool]:
    name = str(operator)
    return bool(_KEPT.match(name)), bool(_LINEAR.match(name))
