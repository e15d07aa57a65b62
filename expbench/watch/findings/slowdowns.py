"""Steps that have become slower on all ranks, for the same work."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from expbench.watch.findings.fault import LEVELS, MIN_MS, MIN_STEPS, OWN_PHASES, Fault, Level
from expbench.watch.findings.intervals import Interval, flagged_intervals, span, trimmed
from expbench.watch.layout import PHASES
from expbench.watch.reading.records import Array, known, median
from expbench.watch.reading.steps import JobSteps, work_ratio
from expbench.watch.schema import Cause

_BASELINE_STEPS = 10
_MEDIAN_OF = 4000  # steps at most, evenly spread
_COMPUTE = ("forward", "backward", "optimizer")
Medians = dict[str, float]


def slowdown_faults(job: JobSteps, explained: list[Interval]) -> list[Fault]:
    """`explained` are the steps that a straggler has slowed."""
    is_free = job.is_usual.copy()
    for interval in explained:
        is_free[interval.steps] = False
    found = list[Fault]()
    # Steps may have become faster first, so baselines come from ever later parts of the run.
    size = _BASELINE_STEPS
    while size < len(steps := np.flatnonzero(is_free)):
        baseline = steps[size // 2 if size > _BASELINE_STEPS else 0 : size]
        before, is_later = _medians(job, baseline), np.arange(job.count) > baseline[0]
        for level, phase, is_slow in _slow_steps(job, before):
            for interval in flagged_intervals(is_slow, is_free & is_later, MIN_STEPS):
                name = f"{phase or 'step'}_ms"
                interval = trimmed(interval, job.typical[name] - before[name], is_free)
                if fault := _confirmed(job, interval, is_free, level, phase):
                    found.append(fault)
                    is_free[interval.steps] = False
        size *= 4
    return list(_merged(found))


def _slow_steps(job: JobSteps, before: Medians) -> Iterator[tuple[Level, str | None, Array]]:
    now, work = job.typical, work_ratio(job.typical, before)
    for level in reversed([each for each in LEVELS if each.seconds <= job.elapsed_s[-1]]):
        least_ms = max(MIN_MS, level.share * before["step_ms"])
        for phase in _own_phases(job):
            values, usual = now[f"{phase}_ms"], work * known(np.array(before[f"{phase}_ms"]))
            yield (
                level,
                phase,
                values >= np.fmax(usual + least_ms, _flag(level.phase_ratio) * usual),
            )
        yield level, None, now["step_ms"] >= _flag(level.step_ratio) * work * before["step_ms"]


def _flag(ratio: float) -> float:
    """Single steps scatter around the median that has to reach the ratio."""
    return 1 + 0.7 * (ratio - 1)


def _own_phases(job: JobSteps) -> tuple[str, ...]:
    """With several ranks, backward takes up all their noise, because they wait there."""
    routine = (phase for phase in ("evaluation", "checkpoint") if job.is_routine(f"{phase}_ms"))
    return (*OWN_PHASES, *routine, *(["backward"] if job.attempt.world_size == 1 else []))


def _confirmed(
    job: JobSteps, interval: Interval, is_free: Array, level: Level, phase: str | None
) -> Fault | None:
    earlier = np.flatnonzero(is_free[: interval.first])
    steps = interval.first + np.flatnonzero(is_free[interval.steps])
    if (
        min(len(earlier), len(steps)) < _BASELINE_STEPS / 2
        or job.seconds(*interval) < level.seconds
    ):
        return None
    before, now = _medians(job, earlier), _medians(job, steps)
    work = float(work_ratio(now, before))
    usual = {name: work * np.nan_to_num(before[f"{name}_ms"]) for name in ("step", *PHASES)}
    added = {name: np.nan_to_num(now[f"{name}_ms"]) - ms for name, ms in usual.items()}
    least_ms = max(MIN_MS, level.share * usual["step"])
    if phase is None:
        is_slower = now["step_ms"] >= level.step_ratio * usual["step"] and added["step"] >= least_ms
        largest = max(PHASES, key=added.__getitem__)
        phase = largest if added[largest] >= 0.75 * added["step"] else None
    else:
        # A slower CPU slows all phases alike. Other load spares short ones, and adds no CPU time.
        ratios = [1 + added[x] / usual[x] for x in _COMPUTE if x != phase and usual[x] > 0] or [1]
        is_computing = now["cpu_ms"] - work * before["cpu_ms"] >= 0.7 * added["step"]
        drift = max(1, min(ratios) if is_computing else max(ratios))
        excess_ms = added[phase] - (drift - 1) * usual[phase]
        is_slower = (
            excess_ms >= drift * max(least_ms, (_flag(level.phase_ratio) - 1) * usual[phase])
            and added["step"] >= least_ms / 2
        )
    if not is_slower:
        return None
    added_ms = float(added["step"])
    cause: Cause | None = "data" if phase == "data" else None
    # A host waits for a slow device in whichever phase first reads from it.
    on_device, on_host = (now[x] - work * before[x] for x in ("device_forward_ms", "forward_ms"))
    if 3 * on_device >= added_ms / 2 and on_device >= 2 * on_host:  # forward is a third of the work
        phase, cause = None, "compute"
    return Fault("slowdown", interval, added_ms * interval.length, [], phase, cause, usual["step"])


def _medians(job: JobSteps, steps: Array) -> Medians:
    steps = steps[:: 1 + len(steps) // _MEDIAN_OF]
    return {name: median(values[steps]) for name, values in job.typical.items()}


def _merged(faults: list[Fault]) -> Iterator[Fault]:
    for key in dict.fromkeys((fault.phase, fault.cause) for fault in faults):
        same = [fault for fault in faults if (fault.phase, fault.cause) == key]
        yield replace(
            min(same, key=lambda fault: fault.interval),
            interval=span([fault.interval for fault in same]),
            lost_ms=sum(fault.lost_ms for fault in same),
            episodes=len(same),
        )
