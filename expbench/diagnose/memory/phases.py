"""The phase of the step in which each block was allocated, and from its lifetime, its category."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from expbench.diagnose.memory.history import History, Integers
from expbench.results.memory import CATEGORIES

PHASES = (None, "forward", "backward", "optimizer")
NO_PHASE, FORWARD, BACKWARD, OPTIMIZER = range(len(PHASES))
CATEGORY_NUMBERS = {name: number for number, name in enumerate(CATEGORIES)}
# torch itself annotates an optimizer's step. Users often name the other two.
_ANNOTATED_PHASES = {
    OPTIMIZER: re.compile(r"Optimizer\.step#|\W*optimizer\W*$", re.IGNORECASE),
    BACKWARD: re.compile(r"\W*backward\W*$", re.IGNORECASE),
    FORWARD: re.compile(r"\W*forward\W*$", re.IGNORECASE),
}


class Phases:
    def __init__(self, history: History) -> None:
        self._history = history
        self.of_block = self._phases_of_blocks()
        self._is_recorded = history.start > 0

    def categories(self, until: int) -> Integers:
        """A block that outlives its phase is what that phase is for, and the rest are temporary.

        What happened after the position `until` is left out, since an exception frees everything.
        """
        history, phase = self._history, self.of_block
        categories = np.full(len(phase), CATEGORY_NUMBERS["unknown"])

        def label(blocks: NDArray[np.bool_], name: str) -> None:
            categories[blocks] = CATEGORY_NUMBERS[name]

        next_backward = np.minimum(self._next(history.start, BACKWARD), until)
        end_of_backward = np.minimum(self._end_of_backward(), until)
        reaches_backward = history.end > next_backward
        label(phase != NO_PHASE, "temporary")
        label((phase == FORWARD) & reaches_backward, "activations")
        label((phase == BACKWARD) & (history.end > end_of_backward), "gradients")
        after_update = np.minimum(self._next(history.start, FORWARD, BACKWARD), until)
        label((phase == OPTIMIZER) & (history.end > after_update), "optimizer_state")
        # Such as a loss that is computed outside any module: backward frees what it had saved.
        is_freed_by_backward = history.end <= end_of_backward
        is_saved = reaches_backward & is_freed_by_backward & self._is_recorded
        label((phase == NO_PHASE) & is_saved, "activations")

        stated = [
            "activations" if "recomputed" in stack.traits and not stack.category else stack.category
            for stack in history.stacks
        ]
        by_stack = np.array([CATEGORY_NUMBERS.get(name or "", -1) for name in stated])[
            history.stack
        ]
        categories = np.where(by_stack >= 0, by_stack, categories)
        for block, name in history.labels.items():
            categories[block] = CATEGORY_NUMBERS[name]
        return categories

    def step_boundaries(self) -> list[int]:
        """The positions between one step and the next."""
        history = self._history
        ends = [x for x in history.annotations if x.stage == "END" and _is_update(x.name)]
        # Annotations outlast the allocations of a history that has wrapped around.
        if history.time_us is not None:
            ends = [each for each in ends if each.time_us >= history.time_us[0]]
        if len(ends) > 1 and history.time_us is not None:
            counts = Counter(each.name for each in ends)
            rarest = min(counts, key=counts.__getitem__)  # others may update several times a step
            return sorted(history.position_at(x.time_us + 1) for x in ends if x.name == rarest)
        is_marked = self._is_recorded & (self.of_block != NO_PHASE)
        phases, starts = self.of_block[is_marked], history.start[is_marked]
        # A fused optimizer allocates nothing after its first step.
        for last_phase in (OPTIMIZER, BACKWARD):
            begins_step = (phases[1:] == FORWARD) & (phases[:-1] == last_phase)
            if begins_step.sum() > 1:
                break
        return [int(position) - 1 for position in starts[1:][begins_step]]

    def _phases_of_blocks(self) -> Integers:
        history = self._history
        phases = np.array([PHASES.index(stack.phase) for stack in history.stacks])[history.stack]
        annotated = np.zeros(history.last + 1, dtype=np.int64)
        for phase, first, last in self._annotated_ranges():
            annotated[first + 1 : last + 1] = phase
        if any(stack.phase == "forward" for stack in history.stacks):
            # A GPU's backward runs on a thread of its own, which has no Python frames.
            phases[(phases == NO_PHASE) & (history.stack == 0) & (history.start > 0)] = BACKWARD
        return np.where(phases == NO_PHASE, annotated[history.start], phases)

    def _annotated_ranges(self) -> Iterator[tuple[int, int, int]]:
        """The optimizer's come first, since its closure may hold the others."""
        history = self._history
        if history.time_us is None:
            return
        for phase, pattern in _ANNOTATED_PHASES.items():
            start = None
            for each in history.annotations:
                if not pattern.match(each.name):
                    continue
                if each.stage == "START":
                    start = history.position_at(each.time_us)
                elif start is not None:
                    yield phase, start, history.position_at(each.time_us + 1)
                    start = None

    def _next(self, positions: Integers, *phases: int) -> Integers:
        """For each position, that of the next allocation in one of these phases, or the last."""
        starts = self._history.start[self._is_recorded & np.isin(self.of_block, phases)]
        return np.append(starts, self._history.last)[np.searchsorted(starts, positions, "right")]

    def _end_of_backward(self) -> Integers:
        """For each block, where the backward ends that it was made in, or that comes next."""
        history = self._history
        inside = self._next(history.start - 1, BACKWARD)
        updates = sorted(at for phase, at, _ in self._annotated_ranges() if phase == OPTIMIZER)
        annotated = np.array([*updates, history.last])[np.searchsorted(updates, inside)]
        update = np.minimum(annotated, self._next(inside, OPTIMIZER))
        # Without an update, zero_grad may come at any time after backward's last allocation.
        forward = self._next(inside, FORWARD)
        starts = np.append(0, history.start[self._is_recorded & (self.of_block == BACKWARD)])
        last_allocation = starts[np.searchsorted(starts, forward, "right") - 1]
        return np.where(update <= forward, update, last_allocation)


def _is_update(annotation: str) -> bool:
    return annotation.startswith("Optimizer.step#")
