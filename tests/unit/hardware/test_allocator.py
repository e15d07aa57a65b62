"""The model of CUDA's caching allocator, against torch's documented rules and real snapshots."""

import gzip
import os
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from expbench.prediction.allocator import Block, CachingAllocator
from expbench.system.pickles import load_plain_pickle

MIB = 2**20
SNAPSHOTS = Path(os.environ.get("EXPBENCH_TEST_SNAPSHOTS", "missing"))
needs_snapshots = pytest.mark.skipif(not SNAPSHOTS.is_dir(), reason="needs real memory snapshots")


@pytest.mark.parametrize(
    ("size", "reserved"),
    [(1, 2 * MIB), (MIB, 2 * MIB), (MIB + 1, 20 * MIB), (10 * MIB, 10 * MIB), (11 * MIB, 12 * MIB)],
)
def test_a_first_request_reserves_a_segment_of_its_class(size, reserved):
    allocator = CachingAllocator()
    allocator.allocate(size)
    assert allocator.reserved == reserved


def test_a_freed_block_serves_only_its_own_stream():
    allocator = CachingAllocator()
    allocator.free(allocator.allocate(100 * MIB, "first"))
    allocator.allocate(100 * MIB, "second")
    allocator.allocate(100 * MIB, "first")
    assert allocator.reserved == 200 * MIB


@pytest.mark.parametrize(("is_pinned", "needed_mib"), [(False, 120), (True, 220)])
def test_a_full_gpu_gets_back_only_the_segments_that_hold_no_tensor(is_pinned, needed_mib):
    allocator = CachingAllocator(limit=150 * MIB)
    allocator.free(allocator.allocate(100 * MIB))
    if is_pinned:
        allocator.allocate(2 * MIB)
    allocator.allocate(120 * MIB)
    assert (allocator.peak_reserved, allocator.retries) == (needed_mib * MIB, 1)


@given(st.lists(st.tuples(st.integers(1, 2**12), st.integers(0, 14), st.booleans()), max_size=40))
def test_blocks_never_overlap_and_all_merge_again(requests):
    allocator, live = CachingAllocator(), []
    for size, shift, frees in requests:
        live.append(allocator.allocate(size << shift))
        assert live[-1].size >= size << shift
        spans = sorted((block.address, block.address + block.size) for block in live)
        assert all(end <= start for (_, end), (start, _) in pairwise(spans))
        if frees:
            allocator.free(live.pop(size % len(live)))
    for block in live:
        allocator.free(block)
    allocator.release_cached_segments()
    assert allocator.reserved == 0


def read(name):
    data = next(SNAPSHOTS.rglob(f"{name}*")).read_bytes()
    snapshot = load_plain_pickle(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data)
    return snapshot["segments"], snapshot["device_traces"][0]


def replay(allocator, events, blocks):
    """Returns the address that each allocation gets."""
    addresses = []
    for event in events:
        if event["action"] == "alloc":
            blocks[event["addr"]] = allocator.allocate(event["size"], event["stream"])
            addresses.append(blocks[event["addr"]].address)
        elif event["action"] == "free_completed":
            allocator.free(blocks.pop(event["addr"]))
    return addresses


def real_addresses(events):
    return [event["addr"] for event in events if event["action"] == "alloc"]


@needs_snapshots
@pytest.mark.parametrize("name", ["vanilla", "liger"])
def test_a_process_gets_the_segments_and_addresses_that_it_got_on_a_gpu(name):
    segments, events = read(name)
    mapped = [event for event in events if event["action"] == "segment_alloc"]

    def as_the_driver_did(size):
        assert size == mapped[0]["size"]
        return mapped.pop(0)["addr"]

    allocator = CachingAllocator()
    allocator.address_of_segment = as_the_driver_did
    assert replay(allocator, events, {}) == real_addresses(events)
    assert allocator.reserved == sum(segment["total_size"] for segment in segments)


@needs_snapshots
def test_a_training_step_gets_the_addresses_that_it_got_on_a_gpu():
    """The trace starts in a running job, so the blocks that were live then are put in place."""
    segments, events = read("medium")
    live = {
        block["address"]: block["requested_size"]
        for segment in segments
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    }
    for event in reversed(events):
        if event["action"] == "alloc":
            del live[event["addr"]]
        elif event["action"] == "free_completed":
            live[event["addr"]] = event["size"]
    allocator, blocks, gaps = CachingAllocator(), {}, []
    for segment in segments:
        start, size = segment["address"], segment["total_size"]
        is_small = segment["segment_type"] == "small"
        pool = allocator._pools[0, is_small]
        own = sorted(address for address in live if start <= address < start + size)
        ends = [address - (-live[address] // 512) * 512 for address in own]
        if ends and not is_small:  # a remainder of 1 MiB or less is not split off
            following = [*own[1:], start + size]
            ends = [n if n - end <= MIB else end for end, n in zip(ends, following, strict=True)]
        edges, previous = sorted({start, start + size, *own, *ends}), None
        for address, end in pairwise(edges):
            block = Block(address, end - address, pool)
            block.is_free, block.previous = False, previous
            if previous:
                previous.next = block
            previous = block
            if address in live:
                blocks[address] = block
            else:
                gaps.append(block)
    for gap in gaps:
        allocator.free(gap)
    assert replay(allocator, events, blocks) == real_addresses(events)
    assert allocator.reserved == 0  # like the real step, it needs no new segment
