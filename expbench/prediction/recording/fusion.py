"""What inductor makes of recorded operators: fewer kernels, less traffic, and less to keep.

Consecutive memory-bound operators become one region. A value is stored only if a kernel that cannot
be fused needs it, or if that is cheaper than computing it again where it is used.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from expbench.prediction.events import LOSS, Allocation, Event, Gradient, Operator, Segment

_SCALAR_BYTES = 8
_OPERATORS_PER_KERNEL = 6  # assumed: a region of many shapes is more than one kernel

Sizes = dict[int, int]  # bytes, by storage


@dataclass(eq=False)
class Pass:
    """A segment's forward or backward. Its events are replaced in place."""

    events: list[Event]
    is_compiled: bool
    is_backward: bool


@dataclass(eq=False)
class _Region:
    """Operators that run as one. What cannot be fused is a region by itself."""

    owner: Pass
    is_fusible: bool
    operators: list[Operator] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)
    after: list[Event] = field(default_factory=list)


def fuse_segments(segments: Sequence[Segment], is_whole: bool) -> None:
    """Fuses the blocks, or the whole model. The loss is computed outside of what is compiled."""
    compiled = [(x, x.is_block or (is_whole and x.name != LOSS)) for x in segments]
    forward = [Pass(segment.forward, is_compiled, False) for segment, is_compiled in compiled]
    backward = [Pass(segment.backward, is_compiled, True) for segment, is_compiled in compiled]
    fuse([*forward, *reversed(backward)])


def fuse(passes: Sequence[Pass]) -> None:
    """`passes` are those of one microbatch, in the order in which they ran."""
    _merge_duplicates(passes)
    regions = [region for each in passes for region in _regions(each)]
    frees = {
        event.storage: (number, event)
        for number, region in enumerate(regions)
        for event in region.after
        if isinstance(event, Allocation)
    }
    inlined = _inlined(regions, set(frees))
    kernels = [_kernels(region, inlined) for region in regions]

    # A compiled graph frees each of its values after the last use.
    last_use = {s: n for n, own in enumerate(kernels) for x in own for s in (*x.reads, *x.writes)}
    freed_at: dict[int, list[Event]] = defaultdict(list)
    for storage, (number, event) in frees.items():
        last = last_use.get(storage, number)
        if storage not in inlined:
            is_moved = last > number or regions[last].owner.is_compiled
            freed_at[last if is_moved else number].append(event)
    for each in passes:
        each.events.clear()
    for number, region in enumerate(regions):
        region.owner.events += [
            *(each for each in region.allocations if each.storage not in inlined),
            *kernels[number],
            *freed_at[number],
            *(event for event in region.after if not isinstance(event, Allocation)),
        ]
    for each in (each for each in passes if each.is_compiled):
        each.events.sort(key=lambda event: isinstance(event, Gradient))  # a graph returns them last


def _is_fusible(operator: Operator) -> bool:
    return not (operator.work or operator.is_opaque or operator.synchronizes)


def _merge_duplicates(passes: Sequence[Pass]) -> None:
    """Common subexpressions, such as the casts of one input for three projections."""
    events = [event for each in passes for event in each.events]
    writes = Counter(s for event in events if isinstance(event, Operator) for s in event.writes)
    freed = {x.storage for x in events if isinstance(x, Allocation) and x.bytes < 0}
    same: dict[int, int] = {}
    for each in passes:
        seen: dict[Hashable, Sizes] = {}
        for operator in (event for event in each.events if isinstance(event, Operator)):
            operator.reads = {same.get(s, s): size for s, size in operator.reads.items()}
            is_pure = all(writes[s] == 1 and s in freed for s in operator.writes)
            if each.is_compiled and operator.reads and is_pure and _is_fusible(operator):
                first = seen.setdefault((operator.call, *operator.reads), operator.writes)
                original = operator.reads if _pads_nothing(operator) else first
                if len(original) == 1 and original is not operator.writes and operator.call:
                    same |= dict(zip(operator.writes, original, strict=True))
                    operator.reads, operator.writes = {}, {}
    for each in passes:
        each.events[:] = [x for x in each.events if getattr(x, "storage", None) not in same]


def _pads_nothing(operator: Operator) -> bool:
    is_same_size = list(operator.reads.values()) == list(operator.writes.values())
    return operator.name == "constant_pad_nd" and is_same_size


def _regions(owner: Pass) -> Iterator[_Region]:
    region, allocations = _Region(owner, False), list[Allocation]()
    for event in owner.events:
        if isinstance(event, Allocation) and event.bytes > 0:
            allocations.append(event)
        elif not isinstance(event, Operator):
            region.after.append(event)
        elif event.bytes or not owner.is_compiled:
            is_fusible = owner.is_compiled and _is_fusible(event)
            if not (is_fusible and region.is_fusible) or _needs_a_total(event, region):
                yield region
                region = _Region(owner, is_fusible)
            region.operators.append(event)
            region.allocations += allocations
            allocations = []
    region.allocations += allocations
    yield region


def _needs_a_total(operator: Operator, region: _Region) -> bool:
    """Whether it applies a reduction of a whole tensor, as float8's scale is, to another."""
    return max(operator.writes.values(), default=0) > _SCALAR_BYTES and any(
        0 < earlier.writes.get(storage, 0) <= _SCALAR_BYTES
        for earlier in region.operators
        for storage in operator.reads
    )


def _inlined(regions: Sequence[_Region], freed: set[int]) -> dict[int, Sizes]:
    """The values that are never stored, each with the stored values that it is computed from."""
    readers: dict[int, list[_Region]] = defaultdict(list)
    writes = Counter[int]()
    for region in regions:
        for operator in region.operators:
            writes.update(operator.writes.keys())
            for storage in operator.reads:
                readers[storage].append(region)
    kept = {s for s, own in readers.items() if any(each.owner.is_backward for each in own)}
    inlined: dict[int, Sizes] = {}
    for region in (each for each in regions if each.is_fusible):
        for operator in region.operators:
            sources = _sources(operator, inlined)
            newly_kept = sum(size for s, size in sources.items() if s in freed and s not in kept)
            for storage, size in operator.writes.items():
                others = [each for each in readers[storage] if each is not region]
                later = [each for each in others if each.owner is not region.owner]
                is_recomputed = not region.owner.is_backward and newly_kept < size
                if (
                    storage in freed
                    and writes[storage] == 1
                    and all(each.is_fusible for each in others)
                    and (len(later) == len(others) or _large(sources) <= size)
                    and all(is_recomputed and each.owner.is_backward for each in later)
                ):
                    inlined[storage] = sources
                    if later:
                        kept.update(sources)
    return inlined


def _large(sources: Sizes) -> int:
    """Their bytes, without those of scales and other values that are next to nothing."""
    largest = max(sources.values(), default=0)
    return sum(size for size in sources.values() if 64 * size > largest)


def _sources(operator: Operator, inlined: dict[int, Sizes]) -> Sizes:
    found: Sizes = {}
    for storage, size in operator.reads.items():
        found |= inlined.get(storage, {storage: size})
    return found


def _kernels(region: _Region, inlined: dict[int, Sizes]) -> list[Operator]:
    if not region.is_fusible:
        is_compiled = region.owner.is_compiled
        return [replace(x, dispatches=0) if is_compiled else x for x in region.operators]
    reads: Sizes = {}
    writes: Sizes = {}
    for operator in region.operators:
        if stored := {s: size for s, size in operator.writes.items() if s not in inlined}:
            reads |= {s: size for s, size in _sources(operator, inlined).items() if s not in writes}
            writes |= stored
    launches = -(-len(region.operators) // _OPERATORS_PER_KERNEL)
    return [Operator("fused", reads, writes, launches=launches)] if writes else []
