"""The collectives in a trace: which, when, and of how many bytes."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from expbench.analysis.trace.files import Event

_OPS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "sendrecv": "send_recv",
    **{
        name: name
        for name in ("broadcast", "barrier", "reduce", "gather", "scatter", "send", "recv")
    },
}
# As c10 names a type, and as C++ does; without spaces, in lower case.
_TYPES_BY_SIZE = {
    1: "byte char signedchar unsignedchar bool float8_e4m3fn float8_e5m2",
    2: "half bfloat16 short shortint",
    4: "float int",
    8: "double long longint",
}
_ITEM_BYTES = {name: size for size, names in _TYPES_BY_SIZE.items() for name in names.split()}


class Call(NamedTuple):
    op: str
    start: float
    end: float
    bytes: int | None  # of the whole array, as nccl-tests counts them
    group_size: int | None


def gloo_calls(
    events: Sequence[Event], ranges: Sequence[Event], size: int | None
) -> Iterator[Call]:
    """`size` is that of every process group, if they all have the same."""
    gathered = {}  # gloo notes a gather's part alone; the call that queued it has the whole
    for event in ranges:
        if event.name == "c10d::_allgather_base_" and len(counts := _counts(event)) > 1:
            gathered[counts[1]] = counts[0] // max(1, counts[1])
    for event in events:
        op = _op(event.name)
        parts = gathered.get(next(iter(_counts(event)), 0), size) if op == "all_gather" else size
        yield Call(op, event.ts, event.end, _input_bytes(event, op, parts), parts)


def kernel_calls(
    kernels: Sequence[Event],
    launches: Mapping[Any, Event],
    ranges: Sequence[Event],
    size: int | None,
) -> Iterator[Call]:
    """A new kernel describes itself. An old one is described by the range that launched it."""
    notes = sorted(
        (event for event in ranges if event.name.startswith("nccl:")), key=lambda e: e.ts
    )
    starts = [note.ts for note in notes]
    for kernel in kernels:
        facts, op, count, group = kernel.arguments(), _op(kernel.name), None, size
        if facts.get("Collective name"):
            op, group = _op(str(facts["Collective name"])), _whole(facts.get("Group size")) or size
            items = max(_whole(facts.get(f"{way} msg nelems")) for way in ("In", "Out"))
            count = items * _item_bytes(facts.get("dtype")) or None
        elif launch := launches.get(_whole(facts.get("correlation"))):
            index = bisect_right(starts, launch.ts) - 1
            if index >= 0 and launch.ts <= notes[index].end:
                op = _op(notes[index].name)
                count = _input_bytes(notes[index], op, size)
        yield Call(op, kernel.ts, kernel.end, count, group)


def _op(name: str) -> str:
    letters = re.sub("[^a-z]", "", name.partition("(")[0].lower())
    return next((op for sign, op in _OPS.items() if sign in letters), name.partition("(")[0])


def _input_bytes(event: Event, op: str, group_size: int | None) -> int | None:
    types = event.arguments().get("Input type")
    pairs = zip(_counts(event), types if isinstance(types, list) else (), strict=False)
    count = sum(items * _item_bytes(name) for items, name in pairs)
    return count * ((group_size or 0) if op == "all_gather" else 1) or None


def _counts(event: Event) -> list[int]:
    shapes = event.arguments().get("Input Dims")
    return [
        math.prod(map(_whole, shape)) if isinstance(shape, list) else 0
        for shape in (shapes if isinstance(shapes, list) else ())
    ]


def _item_bytes(name: object) -> int:
    return _ITEM_BYTES.get(str(name).lower().removeprefix("c10::").replace(" ", ""), 0)


def _whole(value: object) -> int:
    """Tools that rewrite a trace may leave 8.0 or "8"."""
    try:
        return msgspec.convert(value, int, strict=False)
    except msgspec.ValidationError:
        return 0
