"""One device's part of a snapshot, as arrays: when each block was allocated and freed.

A position counts the device's events from 1. Position 0 is the state before the history begins.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from expbench.diagnose.memory.stacks import Stack, Stacks
from expbench.results.memory import CATEGORIES

Integers = NDArray[np.int64]
MALFORMED = (TypeError, KeyError, AttributeError, ValueError, OverflowError, msgspec.DecodeError)
_MAX_SIZE = 1 << 44  # of a block that exists
_Size = Annotated[int, Meta(ge=0, le=_MAX_SIZE)]
_Number = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
_SEGMENT_SIGNS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
# Snapshots that torch derives from its profiler have categories too.
_LABELS = {name: name for name in CATEGORIES} | {
    "parameter": "parameters",
    "gradient": "gradients",
    "activation": "activations",
    "autograd_detail": "temporary",
    "input": "other",
}


class _Block(Struct):
    size: _Size
    state: str
    requested_size: _Size | None = None
    address: _Number | None = None
    frames: Any = None
    category: str | None = None


class Segment(Struct):
    address: _Number
    total_size: _Size
    blocks: list[_Block] = []
    device: _Number = 0
    is_expandable: bool = False


class Annotation(Struct):
    name: str
    stage: str
    time_us: _Number
    device: int = 0


class Failure(Struct):
    size: _Number | None = None
    device_free: _Number | None = None
    frames: Any = None
    time_us: _Number = 0


class Census(Struct):
    """What a rank that ran out of memory adds to its snapshot, under the key `expbench`."""

    device: Annotated[str, Meta(pattern=r"\A\w{1,16}\Z")]
    unlisted: dict[str, _Size] = {}  # held at the failure, but in no block; by category
    capacity_bytes: _Size | None = None  # as a GPU's error states it
    cached_bytes: _Size = 0  # free in malloc's heap
    to_come_bytes: _Size = 0  # gradients and optimizer state that the step had yet to create
    world_size: Annotated[int, Meta(ge=1, le=1 << 24)] = 1
    is_sharded: bool = False
    is_partial: bool = False


@dataclass
class SegmentChange:
    position: int
    address: int
    size: int  # negative if it was released
    is_mapped: bool  # as a part of an expandable segment


@dataclass
class History:
    device: int
    stacks: list[Stack]
    # One entry for each block.
    start: Integers
    end: Integers  # the position of its free, or one past the last
    size: Integers
    address: Integers
    stack: Integers
    labels: dict[int, str]  # by block: the categories that the snapshot itself gives
    # One entry for each position.
    allocated: Integers
    time_us: Integers | None
    segments: list[Segment]  # as they were at the end
    segment_changes: list[SegmentChange]
    annotations: list[Annotation]
    failure: Failure | None  # the last one
    failure_position: int
    failure_stack: Stack

    @property
    def last(self) -> int:
        return len(self.allocated) - 1

    def held_at(self, position: int) -> NDArray[np.bool_]:
        return (self.start <= position) & (position < self.end)

    def position_at(self, time_us: int) -> int:
        """That of the last event before this time."""
        assert self.time_us is not None
        return max(0, int(np.searchsorted(self.time_us, time_us)) - 1)


def read_histories(snapshot: dict[str, Any]) -> Iterator[History]:
    """One for each device that was used. A malformed snapshot raises any of MALFORMED."""
    segments = defaultdict[int, list[Segment]](list)
    for segment in msgspec.convert(snapshot.get("segments", []), list[Segment]):
        segments[segment.device].append(segment)
    annotations = msgspec.convert(snapshot.get("external_annotations") or [], list[Annotation])
    traces = {n: events for n, events in enumerate(snapshot.get("device_traces", [])) if events}
    for device in sorted({*segments, *traces}):
        own = [each for each in annotations if each.device == device]
        history = _read_history(device, traces.get(device, []), segments[device], own)
        if len(history.size) or history.failure:
            yield history


def _read_history(
    device: int, events: list[Any], segments: list[Segment], annotations: list[Annotation]
) -> History:
    stacks, never = Stacks(), len(events) + 1
    blocks: list[list[int]] = []  # the start, end, size, address and stack of each
    live: dict[int, int] = {}  # blocks by address
    labels: dict[int, str] = {}
    changes, failure, failure_position = [], None, 0
    # A history may be recorded without some kinds of event.
    completes = any(event["action"] == "free_completed" for event in events)
    frees = ("free_completed",) if completes else ("free_requested", "free")
    for position, event in enumerate(events, start=1):
        action = event["action"]
        if action == "alloc":
            address = event["addr"]
            if address in live:  # its free was not recorded
                blocks[live[address]][1] = position
            live[address] = len(blocks)
            if "category" in event and event["category"] in _LABELS:
                labels[len(blocks)] = _LABELS[event["category"]]
            stack = stacks.number(event.get("frames"))
            blocks.append([position, never, event["size"], address, stack])
        elif action in frees:
            if (index := live.pop(event["addr"], None)) is not None:
                blocks[index][1] = position
            else:
                blocks.append([0, position, event["size"], event["addr"], 0])
        elif action in _SEGMENT_SIGNS:
            size = _SEGMENT_SIGNS[action] * msgspec.convert(event["size"], _Size)
            changes.append(SegmentChange(position, int(event["addr"]), size, "map" in action))
        elif action == "oom":
            failure, failure_position = msgspec.convert(event, Failure), position

    for address, block in _active_blocks(segments):
        if (index := live.get(address)) is None:
            index, stack = len(blocks), stacks.number(block.frames)
            blocks.append([0, never, block.requested_size or block.size, address, stack])
        if block.category in _LABELS:
            labels[index] = _LABELS[block.category]

    starts, ends, sizes, addresses, numbers = np.array(blocks, dtype=np.int64).reshape(-1, 5).T
    if sizes.min(initial=0) < 0 or sizes.sum(dtype=float) > 1 << 62:
        raise ValueError("a size is impossible")
    change = np.zeros(never + 1, dtype=np.int64)
    np.add.at(change, starts, sizes)
    np.subtract.at(change, ends, sizes)
    failure_stack = stacks.number(failure.frames if failure else None)
    return History(
        device=device,
        stacks=stacks.all(),
        start=starts,
        end=ends,
        size=sizes,
        address=addresses,
        stack=numbers,
        labels=labels,
        allocated=change[:-1].cumsum(),
        time_us=_times(events),
        segments=segments,
        segment_changes=changes,
        annotations=annotations,
        failure=failure,
        failure_position=failure_position,
        failure_stack=stacks.all()[failure_stack],
    )


def _active_blocks(segments: list[Segment]) -> Iterator[tuple[int, _Block]]:
    """Before torch 2.1, a block has no address of its own."""
    for segment in segments:
        address = segment.address
        for block in segment.blocks:
            if block.state != "inactive":
                yield address if block.address is None else block.address, block
            address += block.size


def _times(events: list[Any]) -> Integers | None:
    times = np.array([0] + [event.get("time_us") or 0 for event in events], dtype=np.int64)
    if not (times > 0).any():
        return None
    return np.maximum.accumulate(np.maximum(times, times[times > 0][0]))
