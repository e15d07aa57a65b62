"""What the caching allocator had reserved, and how much of that was free, at any position."""

from collections import Counter

import numpy as np

from expbench.diagnose.memory.history import History, Integers
from expbench.results.memory import Fragmentation

_ROUNDING = 512  # of a block's size


def reserved_bytes(history: History) -> Integers | None:
    """At each position. None if the segments are missing, or do not cover what was allocated."""
    change = np.zeros(history.last + 1, dtype=np.int64)
    for each in history.segment_changes:
        change[each.position] += each.size
    at_end = sum(segment.total_size for segment in history.segments)
    reserved = at_end - change.sum() + change.cumsum()
    return reserved if reserved.any() and (reserved >= history.allocated).all() else None


def fragmentation(history: History, position: int, reserved: int, held: int) -> Fragmentation:
    # If blocks are missing, as those that an exception freed are, gaps would look too large.
    has_all_blocks = held == history.allocated[position]
    largest = _largest_gap(history, position) if has_all_blocks else None
    return Fragmentation(reserved, max(0, reserved - held), largest)


def _largest_gap(history: History, position: int) -> int:
    """Sweeps over the addresses, counting 1 inside a segment and -1 inside a block."""
    steps, edges = Counter[int](), set[int]()

    def cover(address: int, size: int, weight: int) -> None:
        steps[address] += weight
        steps[address + size] -= weight

    for segment in history.segments:
        cover(segment.address, segment.total_size, 1)
        if not segment.is_expandable:  # a block cannot span two, even if they touch
            edges.add(segment.address)
    for change in reversed(history.segment_changes):
        if change.position <= position:
            break
        cover(change.address, abs(change.size), -1 if change.size > 0 else 1)
        if change.size > 0:
            edges.discard(change.address)
        elif not change.is_mapped:
            edges.add(change.address)
    held = history.held_at(position)
    for address, size in zip(
        history.address[held].tolist(), history.size[held].tolist(), strict=True
    ):
        cover(address, -(-size // _ROUNDING) * _ROUNDING, -1)

    largest = level = gap_start = 0
    for address in sorted(steps):
        was_free, level = level > 0, level + steps[address]
        if was_free:
            largest = max(largest, address - gap_start)
        if not was_free or address in edges:
            gap_start = address
    return largest
