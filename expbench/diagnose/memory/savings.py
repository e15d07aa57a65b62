"""The changes that address the largest holders, and the memory that each would leave."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from expbench.config.limits import LOSS_CHUNKS
from expbench.diagnose.memory.findings import place
from expbench.diagnose.memory.needs import Needs
from expbench.results.memory import MemoryDiagnosis, Saving

_HEADROOM = 0.9  # of the capacity: the allocator cannot fill all of it
_MIN_SHARE_SAVED = 0.05
_KEPT_BY_CHECKPOINTING = 0.1  # of a transformer block's activations, its input is about this share
_FACTORS = (2, 4, 8, 16, 32, 64)


class _Change(NamedTuple):
    kind: str
    text: str
    cost: str
    apply: Callable[[Needs], Needs]


def find_savings(needs: Needs, memory: MemoryDiagnosis) -> list[Saving]:
    """Those that may fit come first, by their cost. The others follow, by what they leave."""
    capacity = memory.capacity_bytes if memory.is_at_failure else None
    # Whatever the capacity seems to be, what was tried did not fit.
    tried = memory.held_bytes + memory.oom_request_bytes if memory.oom_request_bytes else math.inf
    limit = capacity and _HEADROOM * min(capacity, tried)

    def saving(kind: str, text: str, cost: str, left: Needs) -> Saving:
        may_fit = left.total <= limit if limit else None
        return Saving(kind, text, round(left.total), cost, may_fit=may_fit)

    changes = [
        change
        for change in (*_releases(memory), *_changes(needs, limit))
        if change.apply(needs).total < (1 - _MIN_SHARE_SAVED) * needs.total
    ]
    savings = [saving(x.kind, x.text, x.cost, x.apply(needs)) for x in changes]
    if limit and len(changes) > 1 and not any(each.may_fit for each in savings):
        left, kinds = needs, []
        for change in changes:
            if left.total > limit:
                left = change.apply(left)
                kinds.append(change.kind.replace("_", " "))
        text = f"Combine those below: {', '.join(kinds)}"
        savings.append(saving("combined", text, "the sum of theirs", left))
    savings.sort(key=lambda each: each.bytes_left if each.may_fit is False else 0)

    if memory.is_fragmented and not needs.is_expandable:
        text = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
        may_fit = needs.total <= capacity if capacity else None
        setting = Saving("expandable_segments", text, round(needs.total), "little", None, may_fit)
        savings.insert(len(savings) if may_fit is False else 0, setting)
    return savings


def _releases(memory: MemoryDiagnosis) -> Iterator[_Change]:
    """For the line that holds most of what training itself does not need."""
    if site := next((x for x in memory.top_sites if x.category == "other"), None):
        size = min(site.bytes, memory.by_category["other"])
        yield _Change(
            "release",
            f"Keep less from {place(site)}, which is neither the model's state nor for backward",
            "none, if it is not needed",
            lambda x: replace(x, fixed=max(0, x.fixed - size)),
        )


def _changes(needs: Needs, limit: float | None) -> Iterator[_Change]:
    """From the cheapest to the dearest."""

    def least(apply: Callable[[Needs, int], Needs]) -> int:
        """The least factor that fits. If none does, the first beyond which little is saved."""
        for factor in _FACTORS:
            left, at_best = apply(needs, factor).total, apply(needs, _FACTORS[-1]).total
            if not limit or left <= limit or (at_best > limit and left < 1.25 * at_best):
                return factor
        return _FACTORS[-1]

    yield _Change(
        "fused_attention",
        "Use F.scaled_dot_product_attention with a fused kernel, which keeps no scores",
        "none, and usually it is faster",
        lambda x: replace(x, scores=0),
    )
    yield _Change(
        "chunked_loss",
        f"Compute the head and the loss in {LOSS_CHUNKS} chunks, or with a fused cross-entropy",
        "at most the head's forward again",
        lambda x: replace(x, logits=x.logits / LOSS_CHUNKS),
    )
    count = least(_in_microbatches)
    yield _Change(
        "microbatches",
        f"Split each batch into {count} microbatches, and accumulate their gradients",
        "little, while each still fills the device",
        lambda x: _in_microbatches(x, count),
    )
    if needs.ranks > 1 and not needs.is_sharded:
        yield _Change(
            "sharding",
            f"Shard parameters, gradients and optimizer state over the {needs.ranks} ranks (FSDP)",
            "1.5x the communication of DDP",
            lambda x: replace(x, state=x.state / x.ranks, is_sharded=True),
        )
    if needs.layers > 1 and not needs.is_checkpointed:
        yield _Change(
            "checkpointing",
            "Checkpoint the activations of each block",
            "about a third more time, for a second forward",
            _checkpointed,
        )
    factor = least(_on_more_ranks)
    yield _Change(
        "more_ranks",
        f"Spread the same global batch over {factor}x the ranks, with FSDP",
        f"{factor}x the devices, and communication",
        lambda x: _on_more_ranks(x, factor),
    )


def _in_microbatches(needs: Needs, count: int) -> Needs:
    return replace(
        needs,
        scores=needs.scores / count,
        logits=needs.logits / count,
        activations=needs.activations / count,
        temporary=needs.temporary / count,
    )


def _checkpointed(needs: Needs) -> Needs:
    """Each block keeps its input, and one block at a time is recomputed."""
    share = min(1, _KEPT_BY_CHECKPOINTING + 1 / needs.layers)
    return replace(needs, activations=share * needs.activations, scores=needs.scores / needs.layers)


def _on_more_ranks(needs: Needs, factor: int) -> Needs:
    shards = factor if needs.is_sharded else factor * needs.ranks
    return replace(_in_microbatches(needs, factor), state=needs.state / shards)
