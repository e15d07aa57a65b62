"""The changes that would fit, after a real failure and for a real script."""

import json
import platform

import pytest

import expbench
from support.paths import FACTORIES, ROOT

SCRIPT = ROOT / "benchmarks/too_large/train.py"
FAILS_UNLESS_FUSED = """
import torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.AdamW(model.parameters())
def allocate(*_):
    torch.empty(0 if optimizer.param_groups[0]["fused"] else 2**60, dtype=torch.uint8)
optimizer.register_step_pre_hook(allocate)
while True:
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def _only_one_fix(monkeypatch):
    monkeypatch.setattr("expbench.prediction.fixes.search._MAX_SEARCHES", 1)


@pytest.mark.skipif(platform.system() != "Linux", reason="needs RLIMIT_DATA")
def test_a_job_that_ran_out_fits_with_its_first_fix_which_is_stored(command, monkeypatch):
    job = f"model.factory={FACTORIES}/large.py:capped", "parallelism=single", "train.batch_size=32"
    job += "repeats=1", "train.warmup=1", "train.steps=1", "profiler=none", "predict.fixes_s=600"
    job += "device=cpu", "cluster.threads_per_rank=1"
    status, output, errors = command(*job, "hydra.run.dir=failed")
    (failed,) = expbench.load("failed")
    fix = failed.fixes[0]
    line = f"1. {' '.join(fix.overrides)}\n"
    assert status == 1 and output.index("Tensors held") < output.index(line)
    assert "Lower train.batch_size" not in output + errors + failed.error.message

    assert command(*job, *fix.overrides, "hydra.run.dir=fixed").returncode == 0
    (fixed,) = expbench.load("fixed")
    assert fixed.memory.peak_bytes == pytest.approx(fix.peak_bytes, rel=0.05)
    assert fixed.throughput.samples_per_step == 32

    monkeypatch.delattr("expbench.sweep.fixes.OpenProbe")
    for again in ("report", "analyze"):
        assert line in command(again, "failed").stdout


def test_a_change_acts_on_a_script_that_only_fits_with_it(bench, tmp_path):
    (script := tmp_path / "train.py").write_text(FAILS_UNLESS_FUSED)
    jobs = f"script.path='{script}'", "train.fused_optimizer=true,false", "predict.fixes_s=0"
    fused, other = bench(*jobs, "world_size=1")
    assert (fused.status, fused.changes[0].state, fused.verification) == ("ok", "applied", None)
    assert "untouched_ran_out" in fused.warning_kinds and not fused.out_of_memory
    assert other.status == "oom" and other.out_of_memory.request_bytes == 2**60


def test_the_peak_of_a_changed_script_counts_its_buckets_once(job_of):
    script = f"script.path='{SCRIPT}'", "script.args='--width 128 --batch-size 1'"
    result = job_of(*script, "world_size=2", "parallelism=zero1", "verify=false")
    # The weights, their gradients, DDP's copy of those, and half of Adam's two moments.
    assert result.memory.peak_bytes == pytest.approx(4 * 4 * result.model.parameters, rel=0.05)


def test_a_script_gets_overrides_for_what_keys_can_do_and_edits_for_the_rest(command):
    gpu = "hardware=a100_40gb", "world_size=8", "predict.fixes_s=600"
    script = f"script.path={SCRIPT}", "script.args='--width 5120 --batch-size 1024'"
    (job,) = json.loads(command("predict", *gpu, *script, "--json").stdout)["jobs"]
    fix = job["fixes"][0]
    assert not job["fits"] and fix["fits"] and fix["peak_bytes"] < 0.9 * job["capacity_bytes"]
    assert fix["overrides"] in (["parallelism=zero1"], ["parallelism=fsdp"])
    assert "microbatches of" in fix["edits"][0] and "compares samples" in job["fix_notes"][0]
