"""A script's recording as it would be after an edit that no key can make, to price that edit."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from expbench.config.errors import Conflict
from expbench.prediction.commands.records import Recorded
from expbench.prediction.events import (
    Allocation,
    AttentionCall,
    Event,
    Gradient,
    MatmulCall,
    Operator,
    Segment,
)


def with_smaller_microbatches(found: Recorded, parts: int) -> Recorded:
    """Each of its microbatches in that many parts, with accumulation."""
    setup = found.setup
    if not setup.rows or setup.rows % parts:
        raise Conflict(f"The script's microbatch cannot be split into {parts} equal parts.")
    unscaled = _of_the_weights_size(found.recording.segments)

    def scaled(events: list[Event]) -> list[Event]:
        return [_smaller(event, parts, lambda storage: storage not in unscaled) for event in events]

    segments = [
        replace(x, forward=scaled(x.forward), backward=scaled(x.backward), flops=x.flops / parts)
        for x in found.recording.segments
    ]
    setup = replace(
        setup,
        microbatches=setup.microbatches * parts,
        rows=setup.rows // parts,
        samples=setup.samples and setup.samples / parts,
        tokens=setup.tokens and setup.tokens / parts,
    )
    recording = replace(found.recording, segments=segments)
    if found.setup.microbatches == 1:  # accumulation that is added would use no_sync
        recording = replace(recording, syncs_every_microbatch=False)
    return Recorded(setup, recording)


def with_chunked_loss(found: Recorded, chunks: int) -> Recorded:
    """Only one slice of the logits exists at a time, and backward computes it again."""
    segments, vocabulary = found.recording.segments, found.setup.vocabulary
    heads = [
        (index, event)
        for index, segment in enumerate(segments)
        for event in segment.forward
        if isinstance(event, Operator) and getattr(event.work, "columns", 0) == vocabulary
    ]
    if not (vocabulary and len(heads) == 1):
        raise Conflict("The script does not compute all of its logits at once.")
    ((index, head),) = heads
    # A shifted copy of the logits is a little smaller. The last step's may still be held.
    least = sum(head.writes.values()) / 2
    candidates = [*takewhile(_is_allocation, segments[0].forward)]
    candidates += [x for segment in segments[index:] for x in (*segment.forward, *segment.backward)]
    allocations = (x for x in candidates if isinstance(x, Allocation))
    logits = {x.storage for x in allocations if x.bytes > least and x.bytes % vocabulary == 0}
    logits -= _of_the_weights_size(segments)

    def sliced(events: list[Event]) -> list[Event]:
        return [
            _smaller(x, chunks, logits.__contains__) if _is_allocation(x) else x for x in events
        ]

    segments = [
        replace(x, forward=sliced(x.forward), backward=sliced(x.backward)) for x in segments
    ]
    segments[index].backward.insert(0, replace(head, reads={}, call=0))
    return Recorded(found.setup, replace(found.recording, segments=segments))


def _is_allocation(event: Event) -> bool:
    return isinstance(event, Allocation)


def _of_the_weights_size(segments: Sequence[Segment]) -> set[int]:
    """The storages that do not grow with the batch: weights, their casts and their gradients."""
    passes = [x.forward for x in segments] + [x.backward for x in reversed(segments)]
    events = [event for each in passes for event in each]
    made = {x.storage for x in events if isinstance(x, Allocation)}
    sizes = {x.elements * n for each in segments for x in each.parameters for n in (2, 4)}
    found: set[int] = set()
    for operator in (x for x in events if isinstance(x, Operator)):
        found.update(s for s, size in operator.reads.items() if s not in made and size in sizes)
        if operator.reads and found.issuperset(operator.reads):
            found.update(s for s, size in operator.writes.items() if size in sizes)
    for segment in segments:
        found.update(_gradients(segment))
    return found


def _gradients(segment: Segment) -> set[int]:
    """Each is the latest write of its size before it is complete, or what that was cast from."""
    found, operators = set[int](), list[Operator]()
    for event in segment.backward:
        if isinstance(event, Operator):
            operators.append(event)
        elif isinstance(event, Gradient):
            parameter = segment.parameters[event.parameter]
            sizes = {parameter.elements * 2, parameter.elements * 4}
            wanted: set[int] | None = None
            for operator in reversed(operators):
                written = {s for s, size in operator.writes.items() if size in sizes} - found
                if written := written if wanted is None else written & wanted:
                    found |= written
                    if operator.name not in ("_to_copy", "clone", "add"):
                        break
                    wanted = set(operator.reads)
    return found


def _smaller(event: Event, parts: int, scales: Callable[[int], bool]) -> Event:
    if isinstance(event, Allocation) and scales(event.storage):
        return Allocation(event.storage, int(event.bytes / parts), event.category)
    if not isinstance(event, Operator):
        return event
    reads, writes = (
        {storage: size // parts if scales(storage) else size for storage, size in each.items()}
        for each in (event.reads, event.writes)
    )
    work = event.work
    if isinstance(work, AttentionCall):
        heads, *shape, key_value_bytes, ring = work
        work = AttentionCall(heads // parts, *shape, key_value_bytes // parts, ring)  # type: ignore[arg-type, call-arg]
    elif isinstance(work, MatmulCall) and any(map(scales, event.reads)):
        batch, rows, columns, depth, dtype = work
        if not any(map(scales, event.writes)):  # a weight's gradient sums over the batch
            depth /= parts
        elif batch > 1:
            batch /= parts
        else:
            rows /= parts
        work = MatmulCall(batch, rows, columns, depth, dtype)
    return replace(event, reads=reads, writes=writes, work=work)
