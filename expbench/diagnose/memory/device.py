"""The diagnosis of one device of one snapshot."""

import math
from itertools import pairwise

import numpy as np

from expbench.diagnose.memory.history import Census, History, Integers
from expbench.diagnose.memory.needs import needs_at
from expbench.diagnose.memory.phases import CATEGORY_NUMBERS, Phases
from expbench.diagnose.memory.savings import find_savings
from expbench.diagnose.memory.segments import fragmentation, reserved_bytes
from expbench.diagnose.memory.sites import MAX_SITES, Sites
from expbench.results.memory import MemoryDiagnosis, Site, Usage
from expbench.results.units import counted, size

_TIMELINE_POINTS = 1000
_ALLOCATIONS_IN_A_HANDLER = 20  # more after a failure show that the program went on


def diagnose_device(
    history: History, census: Census | None, file: str, ranks: int
) -> MemoryDiagnosis:
    later_allocations = int((history.start > history.failure_position).sum())
    has_failed = history.failure is not None and later_allocations <= _ALLOCATIONS_IN_A_HANDLER
    position = history.failure_position if has_failed else int(history.allocated.argmax())
    phases = Phases(history)
    categories = phases.categories(until=position if has_failed else history.last)
    sites, held = Sites(history, categories), history.held_at(position)

    by_category = {
        name: int(history.size[held & (categories == number)].sum())
        for name, number in CATEGORY_NUMBERS.items()
    }
    if census and has_failed:
        by_category = {name: n + census.unlisted.get(name, 0) for name, n in by_category.items()}
    held_bytes, top_sites = sum(by_category.values()), sites.of_blocks(held.astype(np.int64))
    allocations, kind = int((history.start > 0).sum()), census.device if census else "cuda"
    memory = MemoryDiagnosis(
        file=file,
        device=kind if kind == "cpu" else f"{kind}:{history.device}",
        peak_bytes=max(int(history.allocated.max()), held_bytes),
        held_bytes=held_bytes,
        is_at_failure=has_failed,
        by_category=by_category,
        top_sites=top_sites[:MAX_SITES],
        library_sites=sites.of_blocks(held.astype(np.int64), in_libraries=True)[:MAX_SITES],
        no_line_bytes=held_bytes - sum(site.bytes for site in top_sites),
        before_history_bytes=int(history.size[held & (history.start == 0)].sum()),
        allocations=allocations,
        growth=sites.growth(phases.step_boundaries()),
    )
    reserved = reserved_bytes(history) if memory.device.startswith("cuda") else None
    if reserved is not None:
        memory.peak_reserved_bytes = int(reserved.max())
        memory.fragmentation = fragmentation(history, position, int(reserved[position]), held_bytes)
    if allocations:
        memory.timeline = _timeline(history, categories, reserved)
    if history.failure:
        _add_failure(memory, history, sites, census, reserved)
    memory.notes = _notes(memory, history, census, later_allocations)
    needs = needs_at(history, categories, position, memory, census, ranks)
    memory.savings = find_savings(needs, memory)
    return memory


def _add_failure(
    memory: MemoryDiagnosis,
    history: History,
    sites: Sites,
    census: Census | None,
    reserved: Integers | None,
) -> None:
    failure, stack = history.failure, history.failure_stack
    assert failure is not None
    memory.ran_out, memory.oom_request_bytes = True, failure.size or None
    memory.oom_phase = stack.phase
    if frame := sites.frame_of(stack):
        memory.oom_site = Site(frame.file, frame.line, failure.size or 0, frame.function)
    if frame := sites.library_frame_of(stack):
        memory.oom_library_site = Site(frame.file, frame.line, failure.size or 0, frame.function)
    if census and census.capacity_bytes:
        memory.capacity_bytes = census.capacity_bytes
    elif failure.device_free is None:
        return
    elif reserved is not None:
        memory.capacity_bytes = int(reserved[history.failure_position]) + failure.device_free
    elif census and not census.is_partial:
        memory.capacity_bytes = memory.held_bytes + census.cached_bytes + failure.device_free


def _timeline(history: History, categories: Integers, reserved: Integers | None) -> Usage:
    edges = np.unique(np.linspace(0, history.last + 1, _TIMELINE_POINTS // 2 + 1).astype(int))
    kept = {0, history.last, history.failure_position}
    for first, end in pairwise(edges.tolist()):
        interval = history.allocated[first:end]
        kept |= {first + int(interval.argmax()), first + int(interval.argmin())}
    positions = np.array(sorted(kept))
    series = {}
    for name, number in CATEGORY_NUMBERS.items():
        if (own := categories == number).any():
            change = np.zeros(len(positions) + 1, dtype=np.int64)
            np.add.at(change, np.searchsorted(positions, history.start[own]), history.size[own])
            np.subtract.at(change, np.searchsorted(positions, history.end[own]), history.size[own])
            series[name] = change[:-1].cumsum().tolist()
    times = history.time_us
    has_times = times is not None and times[-1] > times[0]
    x = (times[positions] - times[0]) / 1000 if times is not None and has_times else positions
    at_positions = None if reserved is None else reserved[positions].tolist()
    return Usage(x.tolist(), "ms" if has_times else "events", series, at_positions)


def _notes(
    memory: MemoryDiagnosis, history: History, census: Census | None, later_allocations: int
) -> list[str]:
    notes = []
    if memory.ran_out and not memory.is_at_failure:
        notes.append(
            f"The program went on after the failed request, with "
            f"{counted(later_allocations, 'allocation')}. cuDNN does that when it tries algorithms."
        )
    if census:
        if memory.device == "cpu" and memory.oom_phase == "backward":
            notes.append("Backward's own temporaries were freed by the error, and are not counted.")
        if census.is_partial:
            notes.append("The rank could not list all of its tensors, so it held more than this.")
        if census.cached_bytes >= (memory.oom_request_bytes or math.inf):
            notes.append(
                f"malloc had {size(census.cached_bytes)} free afterwards, in smaller blocks than "
                "the request, or freed by the error."
            )
        if memory.by_category["unknown"] and memory.device != "cpu":
            notes.append("What is unknown was held outside Python, or was freed by the error.")
        return notes
    record = "torch.cuda.memory._record_memory_history()"
    if not memory.allocations:
        notes.append(
            "The snapshot has no history, so this is the memory when it was taken, which may not "
            f"be the peak. Call {record} first."
        )
    elif not any(stack.has_python for stack in history.stacks):
        notes.append(f"The snapshot has no Python stacks. {record} records them by default.")
    elif memory.before_history_bytes > 0.01 * memory.held_bytes:
        notes.append(
            f"{size(memory.before_history_bytes)} were allocated before the history begins. To "
            f"see what for, call {record} before building the model, with enough max_entries."
        )
    return notes
