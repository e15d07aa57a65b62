"""Ranks that fail, and commands that are stopped."""

import os
import signal
import subprocess

import psutil
import pytest
from conftest import EXPBENCH, custom, quick
from sandbox import wait_until

import expbench


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("raises", "failed", "ValueError: planted in rank one"),
        ("is_killed", "failed", "SIGKILL"),
        ("exits_quietly", "failed", "exited with status 0"),
        ("exhausts_memory", "oom", "train.batch_size"),
    ],
)
def test_the_rank_at_fault_is_named_and_the_sweep_goes_on(bench, fault, status, words):
    failed, healthy = bench(*custom(fault, "healthy", file="faulty"), "repeats=2")
    assert (failed.status, failed.error.rank) == (status, 1)
    assert words in failed.error.message
    assert failed.step_ms is None and failed.throughput.samples_per_s is None
    assert healthy.status == "ok" and len(healthy.launches) == 2


@pytest.mark.quiet
def test_the_timeout_tightens_after_warm_up(bench):
    faults = custom("starts_slowly", "hangs", file="faulty")
    slow_start, hang = bench(*faults, "cluster.step_timeout_s=1.5")
    assert slow_start.status == "ok"
    assert (hang.status, hang.error.rank) == ("timeout", 1)
    assert "cluster.step_timeout_s" in hang.error.message and "faulty.py" in hang.error.message
    waiting, asleep = hang.error.stacks
    assert "backward" in waiting and "faulty.py" in asleep


def test_a_rank_that_cannot_answer_is_the_one_blamed(bench):
    (frozen,) = bench(*custom("freezes", file="faulty"), "cluster.step_timeout_s=1")
    assert (frozen.status, frozen.error.rank, frozen.error.stacks[1]) == ("timeout", 1, None)


@pytest.mark.parametrize(
    ("factory", "words"),
    [
        ("raises_in_factory", ["negative dimension", "faulty.py:", "nn.Linear(-1, 4)"]),
        ("returns_a_module_alone", ["faulty.py:", "returned Linear", "(module, inputs)"]),
        ("takes_no_batch_size", ["faulty.py:", "batch_size"]),
        ("ignores_batch_size", ["batch of 16", "[[3, 4]]"]),
        ("has_unused_parameters", ["parallelism.find_unused_parameters=true"]),
        ("forgets_a_weight", ["extra", "init_weights"]),
        ("forgets_a_mask", ["mask", "init_weights"]),
    ],
)
def test_a_users_mistake_is_explained(bench, factory, words):
    (result,) = bench(*custom(factory, file="faulty"))
    assert result.status == "failed"
    assert all(word in result.error.message for word in words), result.error.message


def test_unused_parameters_can_be_allowed(job_of):
    factory = custom("has_unused_parameters", file="faulty")
    assert job_of(*factory, "parallelism.find_unused_parameters=true").step_ms.median > 0


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_a_stopped_command_leaves_no_process_and_keeps_finished_results(tmp_path, how):
    marker, scratch = tmp_path / "lingering", tmp_path / "tmp"
    scratch.mkdir()
    settings = quick(
        *custom("lingers", file="faulty"),
        f"model.args.marker='{marker}'",
        "train.seed=0,1",
        "model.args.linger=false,true",
        "hydra.sweep.dir=sweep",
    )
    with subprocess.Popen(
        [EXPBENCH, "-m", *settings],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as driver:
        wait_until(marker.exists)
        family = psutil.Process(driver.pid).children(recursive=True)
        assert len(family) == 4  # the runner, two ranks, and one rank's child
        sockets = [each for process in family for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
        os.killpg(driver.pid, how)  # as a terminal does
        output, _ = driver.communicate(timeout=60)

    wait_until(lambda: not any(map(is_running, family)), seconds=15)
    assert not list(scratch.glob("expbench-*"))
    statuses = [result.status for result in expbench.load(tmp_path / "sweep")]
    if how == signal.SIGKILL:
        assert statuses == ["ok", "running", "pending", "pending"]
    else:
        assert statuses == ["ok", "cancelled", "cancelled", "cancelled"]
        assert driver.returncode == 130
        assert "samples/s" in output and "Traceback" not in output
