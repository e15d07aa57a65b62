"""What a step needs, divided by the kind of change that would shrink it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from expbench.diagnose.memory.history import Census, History, Integers
from expbench.diagnose.memory.phases import CATEGORY_NUMBERS
from expbench.diagnose.memory.stacks import Stack
from expbench.results.memory import MemoryDiagnosis

_SIZE_TOLERANCE = 0.02  # logits are often shifted by a token


@dataclass(frozen=True)
class Needs:
    state: float  # parameters, gradients and optimizer state
    scores: float  # of attention
    logits: float
    activations: float  # the rest of them
    temporary: float  # those that grow with the batch
    fixed: float
    layers: int  # how often the same lines hold activations
    ranks: int
    is_sharded: bool
    is_checkpointed: bool
    is_expandable: bool  # whether the allocator's segments are

    @property
    def per_batch(self) -> float:
        return self.scores + self.logits + self.activations + self.temporary

    @property
    def total(self) -> float:
        return float(self.state + self.per_batch + self.fixed)


def needs_at(
    history: History,
    categories: Integers,
    position: int,
    memory: MemoryDiagnosis,
    census: Census | None,
    ranks: int,
) -> Needs:
    """After a failure, they include the request, as one more block."""
    held = history.held_at(position)
    stacks, numbers = [*history.stacks, history.failure_stack], history.stack[held]
    sizes, kinds = history.size[held].astype(float), categories[held]
    to_come = census.to_come_bytes if census else 0
    if memory.is_at_failure and memory.oom_request_bytes:
        numbers = np.append(numbers, len(stacks) - 1)
        sizes = np.append(sizes, memory.oom_request_bytes)
        kind = _category_of_request(history.failure_stack)
        kinds = np.append(kinds, CATEGORY_NUMBERS[kind])
        if kind == "optimizer_state":
            to_come = max(0, to_come - memory.oom_request_bytes)

    def of(*names: str) -> NDArray[np.bool_]:
        return np.isin(kinds, [CATEGORY_NUMBERS[name] for name in names])

    def where(flags: list[bool]) -> NDArray[np.bool_]:
        return np.array(flags)[numbers]

    def as_large_as(blocks: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """As the largest of them, in the same or another precision."""
        ratios = sizes / max(1.0, sizes[blocks].max(initial=0))
        is_near = [abs(ratios / ratio - 1) <= _SIZE_TOLERANCE for ratio in (0.5, 1, 2)]
        return np.any(is_near, axis=0) & blocks.any()

    in_update = where([stack.phase == "optimizer" for stack in stacks])
    per_batch = of("activations", "temporary") & ~in_update
    in_loss = where(["loss" in stack.traits for stack in stacks]) & (per_batch | of("gradients"))
    logits = (per_batch | in_loss) & as_large_as(in_loss)
    in_softmax = where(["softmax" in stack.traits for stack in stacks]) & per_batch & ~logits
    functions = {_function(stacks[number]) for number in set(numbers[in_softmax].tolist())}
    in_attention = where(["attention" in x.traits or _function(x) in functions for x in stacks])
    scores = per_batch & ~logits & in_attention & as_large_as(in_softmax)
    rest = per_batch & ~logits & ~scores
    activations = rest & of("activations")
    is_state = of("parameters", "gradients", "optimizer_state") | (of("temporary") & in_update)

    unlisted = census.unlisted if census and memory.is_at_failure else {}
    traits = {trait for stack in stacks for trait in stack.traits}
    return Needs(
        state=sizes[is_state & ~logits].sum() + unlisted.get("gradients", 0) + to_come,
        scores=sizes[scores].sum(),
        logits=sizes[logits].sum(),
        activations=sizes[activations].sum(),
        temporary=sizes[rest & ~activations].sum(),
        fixed=sizes[of("other", "unknown")].sum() + unlisted.get("unknown", 0),
        layers=_repeats(numbers[activations | scores], sizes[activations | scores]),
        ranks=census.world_size if census else ranks,
        is_sharded=census.is_sharded if census else "sharded" in traits,
        is_checkpointed=bool(traits & {"checkpointed", "recomputed"}),
        is_expandable=any(segment.is_expandable for segment in history.segments),
    )


def _category_of_request(stack: Stack) -> str:
    by_phase = {"forward": "activations", "backward": "temporary", "optimizer": "optimizer_state"}
    return stack.category or by_phase.get(stack.phase or "", "unknown")


def _function(stack: Stack) -> tuple[str, str] | None:
    frame = stack.library or stack.site
    return (frame.file, frame.function) if frame else None


def _repeats(stacks: Integers, sizes: NDArray[np.float64]) -> int:
    """How many blocks a stack holds, for the stack of the median byte. Layers share their code."""
    counts = np.bincount(stacks)[stacks] if len(stacks) else stacks
    order = np.argsort(counts)
    middle = np.searchsorted(sizes[order].cumsum(), sizes.sum() / 2)
    return int(counts[order][middle]) if len(counts) else 0
