"""From the log of a simulated step to the requests that a job's first two steps would make.

Like blocks share one recording, and all microbatches do, so a recorded storage stands for many
tensors. Here each tensor gets a number of its own.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count
from typing import NamedTuple

from expbench.prediction.events import Allocation, Segment

SCRATCH = -1  # the storage of a buffer that the recording does not show
# The host runs ahead, so a buffer that another stream reads is free only this many buffers later.
_BUFFERS_IN_FLIGHT = 2

Request = tuple[int, int, str]  # a tensor's number, its bytes or 0 if it is freed, and its stream


class Moment(Enum):
    """The log has the weights, then the optimizer's state, and then the step."""

    STATE = auto()
    STEP = auto()
    UPDATE = auto()


class Allocated(NamedTuple):
    key: Hashable
    sizes: Sequence[int]
    stream: str


class Freed(NamedTuple):
    key: Hashable
    is_in_use: bool


class Ran(NamedTuple):
    microbatch: Hashable
    segment: Segment
    allocations: Sequence[Allocation]


class Kept(NamedTuple):
    microbatch: Hashable
    bytes: int
    key: Hashable


class CacheFreed(NamedTuple):
    microbatch: Hashable
    segment: Segment


class Ended(NamedTuple):
    microbatch: Hashable


Entry = Moment | Allocated | Freed | Ran | Kept | CacheFreed | Ended


def two_steps(log: Sequence[Entry]) -> list[Request]:
    """The first update makes the optimizer's state, in blocks that the second step then lacks."""
    numbering, starts = _Numbering(), {}
    for entry in log:
        if isinstance(entry, Moment):
            starts[entry] = len(numbering.requests)
        else:
            numbering.add(entry)
    numbering.end_step()
    requests, (state, step, update) = numbering.requests, (starts[each] for each in Moment)
    first = requests[step:update] + requests[state:step] + requests[update:]
    return requests[:state] + first + requests[step:]


class _Passed(NamedTuple):
    """A tensor that the segment which allocated it does not free."""

    number: int
    storage: int
    segment: Segment


@dataclass
class _Microbatch:
    own: dict[Segment, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    passed: dict[int, list[_Passed]] = field(default_factory=lambda: defaultdict(list))  # by bytes


class _Numbering:
    def __init__(self) -> None:
        self.requests: list[Request] = []
        self._numbers = count()
        self._keyed: dict[Hashable, list[int]] = {}
        self._in_use = deque[list[int]]()
        self._microbatches: dict[Hashable, _Microbatch] = defaultdict(_Microbatch)
        self._freed_storages: dict[int, set[int]] = {}

    def add(self, entry: Entry) -> None:
        match entry:
            case Ran(microbatch, segment, allocations):
                self._run(self._microbatches[microbatch], segment, allocations)
            case Allocated(key, sizes, stream):
                numbers = [self._allocate(size, stream) for size in sizes]
                if key is not None:
                    self._keyed[key] = numbers
            case Freed(key, is_in_use=False):
                self._free(self._keyed.pop(key, ()))
            case Freed(key):
                self._in_use.append(self._keyed.pop(key, []))
                if len(self._in_use) >= _BUFFERS_IN_FLIGHT:
                    self._free(self._in_use.popleft())
            case Kept(microbatch, size, key):
                alike = self._microbatches[microbatch].passed[size]
                self._keyed[key] = [alike.pop().number if alike else self._allocate(size)]
            case CacheFreed(microbatch, segment):
                self._free_cache(self._microbatches[microbatch], segment)
            case Ended(microbatch):
                ended = self._microbatches.pop(microbatch, _Microbatch())
                self._free(number for own in ended.own.values() for number in own.values())
                self._free(each.number for alike in ended.passed.values() for each in alike)

    def end_step(self) -> None:
        """What is left are the gradients, which the next step begins by freeing."""
        for numbers in (*self._in_use, *self._keyed.values()):
            self._free(numbers)

    def _run(self, held: _Microbatch, segment: Segment, allocations: Iterable[Allocation]) -> None:
        own, freed_here = held.own[segment], self._freed_by(segment)
        for storage, size, _ in allocations:
            if size > 0 and storage in freed_here:
                own[storage] = self._allocate(size)
            elif size > 0:
                held.passed[size].append(_Passed(self._allocate(size), storage, segment))
            elif storage in own:
                self.requests.append((own.pop(storage), 0, ""))
            elif alike := held.passed[-size]:  # if not, another stage allocated it
                self._free([alike.pop(_index_of(storage, segment, alike)).number])

    def _freed_by(self, segment: Segment) -> set[int]:
        if (key := id(segment.forward)) not in self._freed_storages:  # like segments share it
            events = (*segment.forward, *segment.backward)
            freed = {x.storage for x in events if isinstance(x, Allocation) and x.bytes < 0}
            self._freed_storages[key] = freed | {SCRATCH}
        return self._freed_storages[key]

    def _free_cache(self, held: _Microbatch, segment: Segment) -> None:
        """Only its total is recorded. Weights are cast before the segment's output is made."""
        left = segment.cached_bytes
        made = ((x, size) for size, xs in held.passed.items() for x in xs if x.segment is segment)
        for tensor, size in sorted(made):
            if size <= left:
                left -= size
                held.passed[size].remove(tensor)
                self._free([tensor.number])

    def _allocate(self, size: int, stream: str = "compute") -> int:
        number = next(self._numbers)
        self.requests.append((number, size, stream))
        return number

    def _free(self, numbers: Iterable[int]) -> None:
        self.requests += [(number, 0, "") for number in numbers]


def _index_of(storage: int, segment: Segment, alike: Sequence[_Passed]) -> int:
    """Which tensor a segment frees. A copy of a block names the input of the recorded block."""
    latest_first = range(len(alike) - 1, -1, -1)
    for index in latest_first:
        if alike[index].storage == storage:
            return index
    return next((index for index in latest_first if alike[index].segment is not segment), -1)
