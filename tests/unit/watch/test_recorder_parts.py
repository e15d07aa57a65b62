"""The parts of the recorder, on planted steps and clocks."""

import math
import mmap
import random
import time
from types import SimpleNamespace

import pytest
import torch

from expbench.script.observer import phases
from expbench.script.observer.records import Call, Fetch, StepRecord
from expbench.system.memory import memory_limits
from expbench.watch import layout
from expbench.watch.recorder.device import LateCount
from expbench.watch.recorder.facts import resident_bytes
from expbench.watch.recorder.files import Files
from expbench.watch.recorder.tracer import Tracer
from expbench.watch.recorder.triggers import Triggers
from expbench.watch.recorder.work import WorkCounter, read_counts


def test_an_evaluation_takes_its_loading_and_the_time_between_its_calls(monkeypatch):
    monkeypatch.setattr(phases, "perf_counter", iter(range(100)).__next__)
    timer = phases.PhaseTimer()
    for _ in range(2):
        timer.enter(timer.enter(phases.DATA))
        timer.enter(timer.enter_evaluation())
    timer.enter(timer.enter(phases.DATA))
    timer.enter(timer.enter(phases.FORWARD))
    seconds = dict(zip(layout.PHASES, timer.end_step(), strict=True))
    expected = {"evaluation": 6, "data": 1, "forward": 1, "other": 5}
    assert {name: s for name, s in seconds.items() if s} == expected


def triggered(times_ms, **fields):
    triggers, blank = Triggers(), dict.fromkeys(layout.STEP_FIELDS, 0)
    for number, ms in enumerate(times_ms):
        extra = dict.fromkeys(fields, ms - 50)
        triggers.add(layout.STEP.pack(*(blank | {"step_ms": ms} | extra).values()))
        if wanted := triggers.wanted(number + 5):
            triggers.note_traced(wanted[0])
            yield wanted


def test_a_slow_down_and_a_recurring_stall_each_ask_for_one_trace():
    seeded = random.Random(0)
    noisy = [seeded.uniform(45, 55) for _ in range(300)]
    assert not list(triggered(noisy))
    ((kind, step),) = triggered(noisy + [2 * ms for ms in noisy])
    assert kind == "slowdown" and 300 < step < 340
    stalling = [500 if number % 40 == 7 else ms for number, ms in enumerate(noisy)]
    assert list(triggered(stalling)) == [("recurring_stall", 167)]
    assert not list(triggered(stalling, checkpoint_ms=True))


def step_of(calls, fetches, backwards=True):
    made = [Call(1, (4, 8), ((4, 8),), tokens=20, positions=32) for _ in range(calls)]
    for number, call in enumerate(made):
        call.backward = number if backwards else 0
    return StepRecord(made, [Fetch("loader", 4, (4, 8)) for _ in range(fetches)])


def test_a_loader_that_fetches_ahead_does_not_change_the_counts():
    counter = WorkCounter()
    counts = [counter.count(step_of(2, fetches)) for fetches in (3, 2, 2, 1, 3, 2)]
    assert counts == [(8, 40, 64)] * 6


def test_two_views_of_a_batch_count_once_or_not_at_all():
    counter = WorkCounter()
    first, *others = (counter.count(step_of(2, 1, backwards=False)) for _ in range(3))
    assert math.isnan(first[0]) and others == [(4, 20, 64)] * 2


def test_a_count_that_never_comes_from_its_device_is_unknown():
    slot, steps = torch.tensor(-1), [step_of(1, 0), step_of(1, 0)]
    for step in steps:
        step.calls[0].tokens = LateCount(slot)
    assert not read_counts(steps[0], is_last_try=False) and read_counts(steps[0], is_last_try=True)
    slot.fill_(17)
    assert read_counts(steps[1], is_last_try=False)
    assert math.isnan(WorkCounter().count(steps[0])[1]) and WorkCounter().count(steps[1])[1] == 17


def test_records_wait_for_a_full_disk_to_be_cleared_but_not_for_ever(tmp_path):
    (file := tmp_path / "ranks/a.steps").parent.mkdir()
    file.symlink_to("/dev/full")
    files = Files(tmp_path, "a", lambda: 0)
    for content in (b"one", b"two"):
        files.append("steps", content)
        files.work()
    file.unlink()
    files.work()
    assert file.read_bytes() == b"onetwo" and not files.has_failed
    for content in (bytes(17 << 20), b"lost"):
        files.append("steps", content)
    assert files.has_failed


def test_the_memory_limit_may_be_on_a_cgroup_above(tmp_path):
    for name, text in {
        "proc/self/cgroup": "0::/job/step\n4:memory:/old\n3:cpu:/\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "1000\n",
        "sys/fs/cgroup/memory/old/memory.limit_in_bytes": "2000\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(memory_limits(tmp_path))[:-1] == [1000, 2000]


@pytest.mark.parametrize(("disk_mb", "kind"), [(1, "trace"), (0, "trace_skipped")])
def test_traces_keep_to_their_budgets(tmp_path, disk_mb, kind):
    for name in (layout.RANKS, layout.TRACES):
        (tmp_path / name).mkdir()
    files, others = Files(tmp_path, "a", lambda: 0), SimpleNamespace(obstacle=lambda: None)
    settings = {"trace_steps": 1, "trace_time_pct": 1, "trace_disk_mb": disk_mb}
    facts = {"rank": 0, "world_size": 1, "started_at": time.time() - 1e6}
    events = SimpleNamespace(timer=phases.PhaseTimer(), is_inside=False)
    tracer = Tracer(files, settings, facts, events, Triggers(), others, lambda: 0)
    tracer.follow({"name": "x", "trigger": "slowdown", "first_step": 5, "ranks": []}, 5)
    tracer.before_step(5, None)
    with torch.profiler.record_function("outlives the trace"):
        tracer.before_step(6, None)
        with torch.profiler.profile():
            pass
    files.work()
    assert f'"kind": "{kind}"' in (tmp_path / "ranks/a.jsonl").read_text()
    assert len(list(tmp_path.glob("traces/*/*"))) == disk_mb
    assert tracer.spent_s > 0 and tracer.has_budget
    tracer.spent_s = 10_100
    assert not tracer.has_budget


def test_a_mapped_dataset_is_not_counted_as_memory(tmp_path):
    size = 64 << 20
    (file := tmp_path / "tokens.bin").write_bytes(bytes(size))
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as data:
        before = resident_bytes()
        assert not any(data[:: mmap.PAGESIZE])
        after_reading = resident_bytes()
        with mmap.mmap(-1, size) as copy:  # malloc might reuse memory that is resident already
            copy.write(data)
            assert after_reading - before < size / 2 < resident_bytes() - after_reading
