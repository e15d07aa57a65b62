"""repeats=auto, and more launches for a finished sweep."""

import json

import pytest

import expbench
from support.jobs import custom, edit_result, quick, warnings_with

PACED = (*custom("paced_by_seed", file="counted"), "world_size=1")


@pytest.mark.quiet
def test_a_real_sweep_ends_with_a_clear_winner(command):
    settings = quick(*PACED, "train.seed=40,10", "repeats=auto", "hydra.sweep.dir=out")
    status, output, _ = command("-m", *settings, "verbose=true")  # for every line of progress
    slow, fast = expbench.load("out")
    assert status == 0 and 4 <= len(slow.launches) == len(fast.launches) < 12
    assert "job 1 (train.seed=10)" in output and "clearly ahead of every other job" in output
    assert "no 95% interval yet" in output
    starts = sorted((each.started_at, r.name) for r in (slow, fast) for each in r.launches)
    assert "".join(name for _, name in starts).startswith("01100110")

    lead = f"{fast.throughput.samples_per_s / slow.throughput.samples_per_s:.2f}x as fast"
    (pair,) = json.loads(command("compare", "out/1", "out/0", "--json")[1])["pairs"]
    assert lead in output and lead == f"{pair['ratio']:.2f}x as fast" and pair["paired"]


def test_one_job_is_launched_until_its_own_time_is_known_or_the_budget_is_spent(job_of):
    settled = job_of(*PACED, "train.seed=10", "repeats=auto", "margin_pct=80")
    assert len(settled.launches) >= 4 and settled.step_ms.relative_error < 0.8
    assert len(job_of(*PACED, "repeats=auto", "budget_s=0.001").launches) == 1
    network = "task=collectives", "collectives.ops=broadcast", "collectives.sizes_mb=1"
    assert job_of(*network, "repeats=auto", "margin_pct=100").launches_done >= 4


def test_jobs_that_do_different_work_have_no_winner(command):
    status, output, _ = command("-m", *quick(*custom("mlp"), "train.optimizer=adamw,none"))
    assert status == 0 and "Fastest" not in output
    assert "Jobs that differ in train.optimizer do different work" in output


def test_a_finished_sweep_takes_more_launches_and_loses_none(command, tmp_path):
    settings = quick(*custom("mlp"), "world_size=1,2", "verify=true", "compiler=aot_eager")
    command("-m", *settings, "hydra.sweep.dir=out")
    before = expbench.load("out")
    assert command("resume", "out", "repeats=2")[0] == 0
    for old, new in zip(before, expbench.load("out"), strict=True):
        assert new.launches[:1] == old.launches and len(new.launches) == new.job.repeats == 2
        assert (new.status, new.memory.peak_bytes) == ("ok", old.memory.peak_bytes)
        assert new.verification == old.verification and new.environment == old.environment
        assert new.compile.cold_s == old.compile.cold_s and new.compile.warm_s is None
        assert len(list((tmp_path / "out" / new.name / "tensorboard").iterdir())) == 1

    for bad in ("repeats=1", "repeats=x", "train.steps=9", "budget_s=5"):
        assert command("resume", "out", bad)[0] == 2
    # An interrupted extension keeps its launches too.
    edit_result(tmp_path / "out/0", lambda each: each.update(status="cancelled"))
    assert command("resume", "out")[0] == 0
    assert expbench.load("out")[0].launches[0] == before[0].launches[0]


def test_an_interrupted_sweep_goes_on_beside_its_finished_rival(command, tmp_path):
    settings = quick(*PACED, "train.seed=30,10", "repeats=auto", "budget_s=0.001")
    command("-m", *settings, "hydra.sweep.dir=out")
    before = expbench.load("out")
    edit_result(tmp_path / "out/1", lambda each: each.update(status="cancelled"))
    assert command("resume", "out")[0] == 0
    assert [each.launches[0] for each in expbench.load("out")] == [r.launches[0] for r in before]
    assert command("resume", "out", "repeats=3")[0] == 0
    for result in expbench.load("out"):  # three launches give no sequential interval
        assert (len(result.launches), result.sequential, result.step_ms.ci95) == (3, True, None)


def test_a_version_1_sweep_takes_more_launches(command, stored):
    (old,) = expbench.load(stored / "1")
    assert old.step_ms.basis == "median" and "Version 0.1" in old.notes[0]
    assert command("resume", stored / "1", "repeats=4")[0] == 0
    (new,) = expbench.load(stored / "1")
    assert [each.pids for each in new.launches[:3]] == [each.pids for each in old.launches]
    assert len(new.launches) == 4 and new.step_ms.basis == "mean"
    assert warnings_with(new, "expbench's way of measuring") and new.notes == []
