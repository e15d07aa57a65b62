"""Interrupted sweeps, and what status, resume and cancel make of them."""

import json
import random
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import expbench
from support.cluster import in_out
from support.jobs import custom, edit_result
from support.paths import EXPBENCH, FACTORIES
from support.sandbox import wait_until


def start(folder, *arguments):
    return subprocess.Popen([EXPBENCH, *arguments], cwd=folder, stdout=subprocess.DEVNULL)


def finished_files(out):
    finished = [file.parent for file in out.glob("*/result.json") if b'"ok"' in file.read_bytes()]
    files = (file for folder in finished for file in folder.rglob("*") if file.is_file())
    return {file: file.read_bytes() for file in files}


def launches_in(out):
    results = (json.loads(file.read_text()) for file in out.glob("*/result.json"))
    return {launch["started_at"] for result in results for launch in result["launches"]}


def test_a_live_driver_is_left_alone_by_resume_and_stopped_by_cancel(command, tmp_path):
    marker = tmp_path / "marker"
    model = [*custom("lingers_once", file="faulty"), f"+model.args.marker='{marker}'"]
    with start(tmp_path, "-m", *in_out(*model, "train.seed=0,1")) as driver:
        wait_until(marker.exists)
        refused = command("resume", "out")
        assert refused.returncode == 2 and "Another expbench is running" in refused.stderr
        assert "1 ok, 1 running.\nA driver is working" in command("status", "out").stdout
        assert "Cancelled 1 job" in command("cancel", "out").stdout
    assert driver.returncode == 130
    assert "expbench resume out" in command("status", "out").stdout

    before = finished_files(tmp_path / "out")
    assert command("resume", "out").returncode == 0
    assert [result.status for result in expbench.load(tmp_path / "out")] == ["ok", "ok"]
    assert before and before.items() <= finished_files(tmp_path / "out").items()
    assert "finished already" in command("resume", "out").stdout


def stop_after_two_launches(folder, status):
    """As a driver leaves it when it is stopped, in the third launch, before it sees the second."""
    (folder / "samples/launch2/rank1.json").unlink()
    edit_result(
        folder, lambda result: result.update(status=status, launches=result["launches"][:1])
    )


@pytest.mark.parametrize(
    ("status", "is_edited", "kept"),
    [("running", False, 2), ("failed", False, 2), ("cancelled", True, 2), ("failed", True, 0)],
)
def test_resume_runs_only_the_missing_launches(
    bench, job_of, command, tmp_path, status, is_edited, kept
):
    file = shutil.copy(FACTORIES / "plain.py", tmp_path)
    before = job_of(f"model.factory='{file}:mlp'", "repeats=3")
    stop_after_two_launches(bench.directory, status)
    if is_edited:
        Path(file).write_text(Path(file).read_text() + "FIXED = True\n")
    assert command("resume", bench.directory)[0] == 0
    (after,) = expbench.load(bench.directory)
    assert [launch in before.launches for launch in after.launches] == [n < kept for n in range(3)]
    assert ("launches_added_elsewhere" in after.warning_kinds) == (is_edited and kept > 0)


def test_launches_on_other_nodes_are_pointed_out(bench, job_of, command):
    job_of(*custom("mlp"), "repeats=3")
    stop_after_two_launches(bench.directory, "cancelled")
    for file in bench.directory.glob("samples/launch*/*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"hostname": "node7"}))
    assert "different nodes (node7; " in command("resume", bench.directory)[1]


def test_resume_writes_the_report_that_a_killed_driver_did_not(bench, command):
    bench(*custom("mlp"), "train.seed=0,1")
    (bench.directory / "report.html").unlink()
    assert command("resume", bench.directory)[0] == 0 and (bench.directory / "report.html").exists()


@pytest.mark.parametrize("seed", [1, 2])
def test_chaos_always_ends_in_a_complete_sweep(command, tmp_path, seed):
    chance, out = random.Random(seed), tmp_path / "out"
    arguments = ["-m", *in_out(*custom("mlp"), "train.seed=range(8)", "repeats=2")]
    kept, finished = {}, set()
    for victim in chance.sample(["driver", "rank", "driver before any launch"], 3):
        began = time.time()
        with start(tmp_path, *arguments) as driver:
            wait_until((out / "manifest.json").exists)
            if victim != "driver before any launch":
                wait_until(lambda t=began: any(f.stat().st_mtime > t for f in out.glob("*/logs/*")))
            time.sleep(chance.uniform(0, 0.4))
            family = psutil.Process(driver.pid).children(recursive=True)
            if victim == "rank":
                runner = psutil.Process(driver.pid).children()[0]
                with suppress(psutil.NoSuchProcess):
                    chance.choice(wait_until(runner.children)).kill()
                time.sleep(0.3)
            driver.send_signal(signal.SIGKILL)
        assert not [p for p in psutil.wait_procs(family, timeout=15)[1] if p.status() != "zombie"]
        assert command("status", "out").returncode == 0
        assert kept.items() <= finished_files(out).items()
        finished |= launches_in(out)
        kept, arguments = finished_files(out), ["resume", "out"]

    assert command("resume", "out").returncode == 0
    assert [(r.status, len(r.launches)) for r in expbench.load(out)] == [("ok", 2)] * 8
    assert finished <= launches_in(out)
    assert kept.items() <= finished_files(out).items()


@pytest.mark.parametrize("command", ["status", "resume", "cancel", "report"])
def test_a_folder_that_holds_no_run_is_refused(cli, command):
    done = cli(command, "nowhere")
    assert done.returncode == 2 and "nowhere" in done.stderr
