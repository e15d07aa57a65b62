"""How much memory a rank's tensors take.

An accelerator's allocator keeps count. The CPU's does not, so there one extra step, after the timed
ones, runs under the profiler, which sees every allocation, those of compiled code too.
"""

import resource
import sys
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

import torch

from expbench.engine.internals import Allocation, cpu_allocations
from expbench.engine.optimizer import optimizer_state
from expbench.engine.step import TrainStep
from expbench.models.nested import tensors_in
from expbench.parallel.ddp import bucket_bytes
from expbench.parallel.parameters import local_part


def peak_rss_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def current_memory(device: torch.device) -> tuple[str, float]:
    """A figure that is free to read, and its name."""
    if device.type == "cpu":
        return "RSS", peak_rss_bytes()
    return "peak", torch.accelerator.max_memory_allocated(device)


def resident_bytes(step: TrainStep, device: torch.device) -> int:
    """What stays allocated from one step to the next, gradients aside."""
    if device.type != "cpu":
        return torch.accelerator.memory_allocated(device)
    held = [
        step.parameters,
        step.microbatches,
        [vars(module) for module in step.model.module.modules()],
        optimizer_state(step.optimizer),
        step.model.hidden_state(),
        step.input_copy,
    ]
    parts = (local_part(tensor) for tensor in tensors_in(held) if tensor.layout == torch.strided)
    storages = (part.untyped_storage() for part in parts if not part.is_meta)
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
    return sum(sizes.values()) + sum(bucket_bytes(step.model.module) or [])


def cpu_peak_bytes(step: TrainStep, device: torch.device) -> int:
    def whole_cycle() -> None:
        step()
        step.zero_grad()

    step.zero_grad()
    resident = resident_bytes(step, device)
    return resident + high_water(*cpu_allocations(whole_cycle))


def high_water(allocations: Sequence[Allocation], collective_ends: Sequence[int]) -> int:
    """The most bytes held at once.

    The profiler misses releases on gloo's own threads. Those are the buffers of collectives, so a
    block that is never seen released is taken to last until the next collective has ended.
    """
    changes: list[tuple[int, int]] = []
    held: dict[int, Allocation] = {}
    unreleased = []
    for event in allocations:
        block = held.pop(event.address, None)
        if event.size > 0:
            held[event.address] = event
            changes.append((event.at_ns, event.size))
            if block:
                unreleased.append(block)
        elif block:
            changes.append((event.at_ns, event.size))
    for block in (*unreleased, *held.values()):
        following = bisect_left(collective_ends, block.at_ns)
        if following < len(collective_ends):
            changes.append((collective_ends[following], -block.size))
    return max(accumulate((size for _, size in sorted(changes)), initial=0))
