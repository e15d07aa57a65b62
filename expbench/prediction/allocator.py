"""CUDA's caching allocator with its default settings, as in c10/cuda/CUDACachingAllocator.cpp.

It takes segments from the driver and cuts them into blocks. A freed block is kept for a later
request of the same stream and size class, so a process reserves more than its tensors take.
"""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable

ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_MIB = 2**20
_BLOCK_MULTIPLE = 512
_LARGEST_SMALL = _MIB  # requests up to this size have a pool of their own
_SMALL_SEGMENT = 2 * _MIB
_SHARED_SEGMENT = 20 * _MIB  # for the larger requests below _SMALLEST_ALONE
_SMALLEST_ALONE = 10 * _MIB
_SEGMENT_MULTIPLE = 2 * _MIB

# The free blocks of one stream and size class, sorted by size and then by address.
_Pool = list[tuple[int, int, "Block"]]


class Block:
    """A part of a segment. Its neighbours are in the same segment."""

    __slots__ = ("address", "is_free", "next", "pool", "previous", "size")

    def __init__(self, address: int, size: int, pool: _Pool) -> None:
        self.address, self.size, self.pool = address, size, pool
        self.is_free = True
        self.previous: Block | None = None
        self.next: Block | None = None


class CachingAllocator:
    def __init__(self, limit: float = math.inf) -> None:
        """Where a GPU with `limit` bytes would run out of memory, the limit is raised instead."""
        self.limit = limit
        self.reserved = self.peak_reserved = 0
        self.retries = 0  # as `num_alloc_retries` of torch.cuda.memory_stats
        self._pools: dict[tuple[Hashable, bool], _Pool] = defaultdict(list)
        self._next_address = 0

    def allocate(self, size: int, stream: Hashable = None) -> Block:
        size = _rounded_up(max(size, 1), _BLOCK_MULTIPLE)
        is_small = size <= _LARGEST_SMALL
        pool = self._pools[stream, is_small]
        best_fit = bisect_left(pool, (size,))
        block = pool.pop(best_fit)[2] if best_fit < len(pool) else self._new_segment(size, pool)
        # A large block keeps a remainder that only a small request could use.
        if block.size - size > (0 if is_small else _LARGEST_SMALL):
            rest = Block(block.address + size, block.size - size, pool)
            rest.previous, rest.next = block, block.next
            if block.next:
                block.next.previous = rest
            block.next, block.size = rest, size
            insort(pool, (rest.size, rest.address, rest))
        block.is_free = False
        return block

    def free(self, block: Block) -> None:
        pool, before, after = block.pool, block.previous, block.next
        if after and after.is_free:
            del pool[bisect_left(pool, (after.size, after.address))]
            _join(block, after)
        if before and before.is_free:
            del pool[bisect_left(pool, (before.size, before.address))]
            _join(before, block)
            block = before
        block.is_free = True
        insort(pool, (block.size, block.address, block))

    def release_cached_segments(self) -> None:
        """As `torch.cuda.empty_cache`: a segment that holds even one tensor stays."""
        for pool in self._pools.values():
            self.reserved -= sum(size for size, _, x in pool if not (x.previous or x.next))
            pool[:] = [entry for entry in pool if entry[2].previous or entry[2].next]

    def address_of_segment(self, size: int) -> int:
        """The driver's choice. It only decides between free blocks of equal size."""
        self._next_address -= size  # the driver mostly maps each segment below the last
        return self._next_address

    def _new_segment(self, request: int, pool: _Pool) -> Block:
        size = _segment_size(request)
        if self.reserved + size > self.limit:
            self.retries += 1
            self.release_cached_segments()
        self.reserved += size
        self.limit = max(self.limit, self.reserved)
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return Block(self.address_of_segment(size), size, pool)


def _segment_size(request: int) -> int:
    if request <= _LARGEST_SMALL:
        return _SMALL_SEGMENT
    if request < _SMALLEST_ALONE:
        return _SHARED_SEGMENT
    return _rounded_up(request, _SEGMENT_MULTIPLE)


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _join(first: Block, second: Block) -> None:
    first.size += second.size
    first.next = second.next
    if second.next:
        second.next.previous = first
