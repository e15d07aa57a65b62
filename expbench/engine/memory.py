"""How much memory a rank's tensors take.

An accelerator's allocator keeps count. The CPU's does not, so there one extra step, after the timed
ones, runs under the profiler, which sees every allocation, those of compiled code too.
"""

import re
import resource
import sys
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence

import torch
from torch.profiler import record_function

from expbench.engine.internals.allocator import Allocation, allocations
from expbench.engine.optimizer import optimizer_state
from expbench.engine.step import TrainStep
from expbench.models.nested import tensors_in
from expbench.parallel.ddp import bucket_bytes
from expbench.parallel.parameters import local_part
from expbench.results.samples import MemoryRecord
from expbench.results.schema import MemoryTimeline

CATEGORIES = ("parameters", "optimizer_state", "other", "gradients", "activations", "temporary")
_GATHERING = re.compile(r"FSDP::all_gather|FullyShardedDataParallel\._pre_(forward|backward)")
_POINTS = 200


def peak_rss_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def usage_so_far(device: torch.device) -> MemoryRecord:
    usage = MemoryRecord(peak_rss_bytes())
    if device.type != "cpu":  # with its caching turned off, the allocator counts nothing
        usage.peak_bytes = torch.accelerator.max_memory_allocated(device) or None
        usage.reserved_bytes = torch.accelerator.max_memory_reserved(device) or None
    return usage


def current_memory(device: torch.device) -> tuple[str, float]:
    """A figure that is free to read, and its name."""
    if device.type == "cpu":
        return "RSS", peak_rss_bytes()
    return "peak", torch.accelerator.max_memory_allocated(device)


def held_bytes(step: TrainStep, device: torch.device) -> int | None:
    if device.type == "cpu":
        return sum(resident_bytes(step, device).values())
    return torch.accelerator.memory_allocated(device) or None


def resident_bytes(step: TrainStep, device: torch.device) -> dict[str, int]:
    """What stays allocated from one step to the next, by category."""
    held = {
        "parameters": list(step.model.module.parameters()),
        "optimizer_state": optimizer_state(step.optimizer),
        "other": [
            step.microbatches,
            [vars(module) for module in step.model.module.modules()],
            step.model.hidden_state(),
            step.input_copy,
        ],
    }
    totals = dict.fromkeys(CATEGORIES, 0)
    totals["gradients"] = sum(bucket_bytes(step.model.module) or [])
    counted: set[int] = set()
    for category, tensors in held.items():
        sizes = _storages(tensors, device)
        totals[category] += sum(sizes[address] for address in sizes.keys() - counted)
        counted |= sizes.keys()
    if device.type != "cpu":  # such as the workspaces of cuBLAS
        totals["other"] += max(0, torch.accelerator.memory_allocated(device) - sum(totals.values()))
    return totals


def memory_timeline(step: TrainStep, device: torch.device) -> MemoryTimeline:
    """Of one further step."""
    gradients: set[int] = set()

    def whole_cycle() -> None:
        step(record_function)
        gradients.update(_storages([parameter.grad for parameter in step.parameters], device))
        step.zero_grad()

    step.zero_grad()
    resident = resident_bytes(step, device)
    return replay(resident, *allocations(whole_cycle, device), gradients)


def peak_bytes(timeline: MemoryTimeline) -> int:
    return max(map(sum, zip(*timeline.bytes.values(), strict=True)))


def replay(
    resident: dict[str, int],
    events: Sequence[Allocation],
    collective_ends: Sequence[int],
    gradients: Collection[int] = (),
) -> MemoryTimeline:
    """Thinned to the fullest moment of each short stretch, so the peak is kept."""
    changes = sorted(_changes(events, collective_ends, gradients))
    start, end = (changes[0][0], changes[-1][0]) if changes else (0, 0)
    held, total = dict.fromkeys(CATEGORIES, 0) | resident, sum(resident.values())
    fullest = {-1: (total, start, dict(held))}
    for at_ns, size, category in changes:
        held[category] += size
        total += size
        stretch = (at_ns - start) * _POINTS // (end - start + 1)
        if stretch not in fullest or total > fullest[stretch][0]:
            fullest[stretch] = total, at_ns, dict(held)
    return MemoryTimeline(
        time_ms=[round((at_ns - start) / 1e6, 3) for _, at_ns, _ in fullest.values()],
        bytes={name: [sizes[name] for *_, sizes in fullest.values()] for name in CATEGORIES},
    )


def _changes(
    events: Sequence[Allocation], collective_ends: Sequence[int], gradients: Collection[int]
) -> Iterator[tuple[int, int, str]]:
    """The profiler misses releases on gloo's own threads. Those are the buffers of collectives, so
    a block that is never seen released is taken to last until the next collective has ended.
    """
    last = {event.address: event for event in events if event.size > 0}
    held: dict[int, Allocation] = {}
    unreleased = []

    def category(block: Allocation) -> str:
        if block.address in gradients and block is last[block.address]:
            return "gradients"
        if any(_GATHERING.match(name) for name in block.ranges):
            return "parameters"
        return "activations" if "forward" in block.ranges else "temporary"

    for event in events:
        block = held.pop(event.address, None)
        if event.size > 0:
            held[event.address] = event
            yield event.at_ns, event.size, category(event)
            unreleased += [block] if block else []
        elif block:
            yield event.at_ns, event.size, category(block)
    for block in (*unreleased, *held.values()):
        following = bisect_left(collective_ends, block.at_ns)
        if following < len(collective_ends):
            yield collective_ends[following], -block.size, category(block)


def _storages(tensors: object, device: torch.device) -> dict[int, int]:
    parts = (local_part(tensor) for tensor in tensors_in(tensors) if tensor.layout == torch.strided)
    storages = (part.untyped_storage() for part in parts if part.device.type == device.type)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}
