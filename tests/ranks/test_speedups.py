"""`expbench tune` on a script without lists, and the speedups.py that `export` writes of it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import expbench
from expbench.tune.files import TuningState
from expbench.tune.script_tuner import ScriptTuner
from support.jobs import custom, quick
from support.paths import SCRIPTS, SUPPORT
from support.script_jobs import changeable, torchrun

SCRIPT = SCRIPTS / "changeable.py"
# Both blocks pause in forward and again when recomputed, and a worker can hide the loading.
SLOW = "recomputes", "block_ms=15", "loading_ms=30", "samples=800", "views"
OTHERS = "compiler=eager", "cluster.threads_per_rank=1"


def run(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines() if line.startswith("loss")]
    return [float(row[1]) for row in rows], {row[2] == "True" for row in rows}


@pytest.fixture
def export(command):
    def export_job(*overrides, expecting=0):
        status, _, errors = command("hydra.run.dir=job", *quick(*map(str, overrides)))
        assert status == 0, errors
        status, output, errors = command("export", "job", "--output", "speedups.py")
        assert status == expecting, errors
        return output + errors

    return export_job


@pytest.fixture
def with_bf16(monkeypatch):
    """Whatever this CPU has. The tests' gains come from pauses, and not from its matmuls."""
    monkeypatch.setattr("expbench.tune.lower_precision.has_fast_bf16", lambda result: True)


def test_tune_finds_the_changes_that_help_and_their_shares(command, with_bf16):
    job = *changeable(*SLOW, "fp32_ms=25"), *OTHERS, "device=cpu", "train.steps=6", "repeats=2"
    status, output, text = command("tune", "--json", *job, "hydra.sweep.dir=out")
    assert status == 0, text
    answer = json.loads(output)
    best, lower = answer["best"], answer["best_lower_precision"]
    assert best["overrides"]["parallelism.checkpointing"] == "off" and answer["verified"]
    assert int(best["overrides"]["data.workers"]) > 0 and "train.precision" not in best["overrides"]
    assert answer["gain"]["ratio"] > 1.3 and best["peak_bytes"]
    shares = {key: x["share"] for x in answer["changes"] for key in x["overrides"] if x["share"]}
    assert sum(shares.values()) == pytest.approx(1)
    assert shares["parallelism.checkpointing"] + shares["data.workers"] > 0.6

    (broken,) = answer["ruled_out"]
    assert broken["overrides"]["train.channels_last"] == "true" and "view" in broken["error"]
    assert lower["overrides"] == best["overrides"] | {"train.precision": "bf16"}
    assert lower["gain_over_best"]["ratio"] > 1.1 and lower["gain_over_best"]["pairs"] == 3
    assert 0 < lower["loss_difference"]["median"] < 0.05

    trials = TuningState.read(Path("out")).trials
    assert (
        sum(
            Path(f"out/{x.folder}/logs/rank0.log").read_text().count("Verification") for x in trials
        )
        == 1
    )
    assert f"expbench export out/{Path(best['folder']).name} --output speedups.py" in text
    assert "share of the gain" in command("report", "out")[1]
    assert command("export", lower["folder"], "--output", "speedups.py")[0] == 0
    assert "autocast_to_bf16()" in Path("speedups.py").read_text()


def test_lower_precision_is_offered_for_a_factory_too(command, with_bf16):
    job = *custom("slow_in_fp32", file="tunable"), "parallelism=single", "train.microbatches=1,2"
    short = "device=cpu", "train.steps=3", "repeats=2", "verify=false", "hydra.sweep.dir=out"
    status, output, text = command("tune", "--json", *job, *short)
    assert status == 0, text
    best, lower = (json.loads(output)[key] for key in ("best", "best_lower_precision"))
    assert expbench.load(best["folder"])[0].job.train.precision == "fp32"
    assert expbench.load(lower["folder"])[0].job.train.precision == "bf16"
    assert lower["gain_over_best"]["ratio"] > 1.5 and "its loss differs by" in text


def test_speedups_train_the_same_and_save_what_the_untouched_script_loads(export, bare_python):
    changes = "train.channels_last=true", "train.fused_optimizer=true", "compiler=aot_eager"
    printed = export(*changes, "train.manual_gc=true", "--", bare_python, SCRIPT, "batch_norm")
    assert f"speedups.py {SCRIPT} batch_norm" in printed
    assert re.search(
        r"changeable.py:\d+, pass `fused=True`.*\n +optimizer = torch.optim.AdamW", printed
    )
    text = Path("speedups.py").read_text()
    assert not re.search(r"(import|from) expbench", text) and "autocast" not in text

    words = "seed", "batch_norm", "steps=4"
    plain, is_contiguous = run(bare_python, SCRIPT, *words)
    fast, is_still = run(bare_python, "speedups.py", SCRIPT, *words, "save=fast.pt", "spawns")
    assert (is_contiguous, is_still) == ({True}, {False})
    assert len(plain) == 4 and fast == pytest.approx(plain, rel=1e-4)
    resumed, _ = run(bare_python, SCRIPT, *words, "load=fast.pt")
    assert resumed[0] < plain[0]
    # A fused optimizer would misread a state that was saved as channels_last.
    state = torch.load("fast.pt.optimizer")
    assert all(x.is_contiguous() for each in state["state"].values() for x in each.values())


def test_speedups_work_under_torchrun_and_by_an_import(export):
    changes = (
        "train.channels_last=true",
        "parallelism.comm_hook=bf16",
        "parallelism.bucket_views=true",
    )
    assert "torchrun --nproc-per-node=2 speedups.py" in export(*changeable(ranks=2), *changes)
    losses, is_contiguous = run(
        *torchrun(sys.executable), "--nproc-per-node=2", "speedups.py", SCRIPT, "steps=2"
    )
    assert len(losses) == 4 and is_contiguous == {False}
    Path("train.py").write_text(f"import speedups\n{SCRIPT.read_text()}")
    assert run(sys.executable, "train.py", "steps=2")[1] == {False}


@pytest.mark.parametrize(
    ("ranks", "change", "message"),
    [(2, "parallelism=zero1", "a part of the state"), (1, "compiler=eager", "nothing to export")],
)
def test_what_cannot_be_handed_over_is_refused(export, ranks, change, message):
    assert message in export(*changeable(ranks=ranks), change, expecting=2)
    assert not Path("speedups.py").exists()


def test_the_changes_hold_in_what_a_script_does_later():
    run(sys.executable, SUPPORT / "long_runs.py")


def test_more_time_finishes_a_comparison_that_the_budget_cut_short(command, monkeypatch):
    others = "cluster.keep_memory=false", "train.fused_optimizer=false", "train.channels_last=false"
    job = *changeable("recomputes", "block_ms=20"), *OTHERS, *others, "data.workers=0", "repeats=1"
    with monkeypatch.context() as patch:
        patch.setattr(ScriptTuner, "is_overdue", lambda tuner: bool(tuner._running))
        status, output, _ = command("tune", *job, "train.steps=3", "hydra.sweep.dir=out")
    assert status == 0 and "no other was timed" in output
    status, output, _ = command("resume", "out", "budget_s=300")
    assert status == 0 and "checkpointing=off" in output.partition("Best:")[2].splitlines()[0]
