"""Allocation events, from the profiler's event tree and from CUDA's memory history."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch


class Allocation(NamedTuple):
    at_ns: int
    address: int
    size: int  # negative for a release
    ranges: tuple[str, ...] = ()  # names of the enclosing profiler events, outermost first


@contextmanager
def recording_allocations(device: torch.device) -> Iterator[tuple[list[Allocation], list[int]]]:
    """At its end, the lists get the allocations and frees, and the end times of gloo's work."""
    found: list[Allocation] = []
    collective_ends: list[int] = []
    with torch.autograd.profiler.profile(use_kineto=True, profile_memory=True) as profile:
        yield found, collective_ends
    assert profile.kineto_results is not None
    unvisited: list[tuple[Any, tuple[str, ...]]]
    unvisited = [(event, ()) for event in profile.kineto_results.experimental_event_tree()]
    while unvisited:
        event, ranges = unvisited.pop()
        if event.tag.name == "Allocation":
            if (fields := event.extra_fields).device.type == device.type:
                found.append(Allocation(event.start_time_ns, fields.ptr, fields.alloc_size, ranges))
            continue
        inner = (*ranges, event.name)
        unvisited += [(child, inner) for child in event.children]
        if inner[-1].startswith("gloo:"):
            collective_ends.append(event.end_time_ns)
    found.sort()
    collective_ends.sort()


def record_cuda_history(is_on: bool) -> None:
    torch.cuda.memory._record_memory_history("all" if is_on else None, max_entries=100_000)


def record_cuda_history_from_the_start() -> None:
    """Waits for the script to initialize CUDA, which a launcher never does."""
    torch.cuda._lazy_call(lambda: record_cuda_history(True))


def cuda_snapshot() -> dict[str, Any]:
    return torch.cuda.memory._snapshot()
