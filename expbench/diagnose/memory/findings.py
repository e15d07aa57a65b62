"""A memory diagnosis in sentences."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath

from expbench.results.diagnosis import Finding
from expbench.results.memory import CATEGORIES, MemoryDiagnosis, Site
from expbench.results.prediction import Remedy
from expbench.results.units import counted, size

_PHASES = {"forward": "forward", "backward": "backward", "optimizer": "the optimizer's step"}
_MIN_SHARE = 0.05  # for a category to be named
_MIN_GROWTH = 0.001  # of the peak, in each step


@dataclass
class MemoryAnalysis:
    """What `analyze --json` prints for snapshots, and for a job that ran out of memory."""

    memory: MemoryDiagnosis | None  # None if the job left no snapshot
    findings: list[Finding]
    warnings: list[str]
    fixes: list[Remedy] = field(default_factory=list)  # as in the job's result
    fix_notes: list[str] = field(default_factory=list)


def place(site: Site) -> str:
    return f"{short_path(site.file)}:{site.line}"


def short_path(file: str) -> str:
    _, is_installed, inside = file.rpartition("-packages/")
    return inside if is_installed else str(PurePath(*PurePath(file).parts[-2:]))


def memory_findings(memory: MemoryDiagnosis) -> Iterator[Finding]:
    def finding(kind: str, message: str) -> Finding:
        return Finding(kind, 0.0, message, None, rank=memory.rank)

    if memory.ran_out:
        yield finding("out_of_memory", failure_message(memory))
    growth, free = memory.growth, memory.fragmentation
    if growth and growth.is_steady and growth.bytes_per_step > _MIN_GROWTH * memory.peak_bytes:
        message = (
            f"Memory grew by {size(round(growth.bytes_per_step))} a step, over "
            f"{counted(growth.steps, 'step')}."
        )
        if growth.top_sites:
            site = growth.top_sites[0]
            message += f" {size(site.bytes)} of that is allocated at {place(site)}."
        advice = " Look for tensors that are kept from step to step, as in a list."
        yield finding("memory_growth", message + advice)
    if free and memory.is_fragmented:
        message = (
            f"The allocator had {size(free.free_bytes)} free, which is more than the request, but "
            "not in one usable block."
        )
        yield finding("fragmentation", message)


def failure_message(memory: MemoryDiagnosis) -> str:
    request = memory.oom_request_bytes
    message = f"A request for {size(request)}" if request else "A request of unknown size"
    message += f" on {memory.device} failed"
    if memory.oom_phase:
        message += f" in {_PHASES[memory.oom_phase]}"
    if memory.oom_site:
        message += f", at {place(memory.oom_site)}"
    if memory.oom_library_site:
        message += f" (inside {place(memory.oom_library_site)})"
    if not memory.is_at_failure:
        return f"{message}."
    message += f". Tensors held {size(memory.held_bytes)}"
    if memory.capacity_bytes:
        message += f" of the {size(memory.capacity_bytes)} that they could have"
        if request and request > memory.capacity_bytes:
            message += ", which the request alone exceeds"
    return f"{message}.{_largest(memory)}"


def peak_message(memory: MemoryDiagnosis) -> str:
    return f"The peak is {size(memory.peak_bytes)}, on {memory.device}.{_largest(memory)}"


def _largest(memory: MemoryDiagnosis) -> str:
    known = {name: count for name, count in memory.by_category.items() if name != "unknown"}
    name, parts = max(known, key=known.__getitem__), []
    if known[name] > _MIN_SHARE * memory.held_bytes:
        parts.append(f"The largest known category is {CATEGORIES[name]}, with {size(known[name])}.")
    if memory.top_sites:
        site = memory.top_sites[0]
        parts.append(f"The line that holds most is {place(site)}, with {size(site.bytes)}.")
    return "".join(f" {part}" for part in parts)
