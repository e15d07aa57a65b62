"""What `expbench tune` refuses, and what it learns of a model before it plans."""

from pathlib import Path

import msgspec
import pytest

from expbench.prediction.probe import traits
from support.jobs import custom
from support.paths import SCRIPTS

SCRIPT = SCRIPTS / "plain.py"


def test_a_model_that_needs_its_weights_is_inspected(resolved):
    job = resolved(*custom("checked_at_start", file="tunable"))
    assert traits(msgspec.json.encode(job))["blocks"] == 4


def test_a_pretrained_model_is_inspected_without_its_weights(resolved, tmp_path, monkeypatch):
    import transformers

    sizes = {"hidden_size": 24, "intermediate_size": 24, "vocab_size": 50, "num_hidden_layers": 3}
    transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).save_pretrained(tmp_path)
    monkeypatch.setattr("expbench.prediction.recording.build._MAX_REAL_BYTES", 0)
    job = resolved(*custom("pretrained", file="tunable"), f"model.args.folder='{tmp_path}'")
    assert traits(msgspec.json.encode(job))["blocks"] == 3


@pytest.mark.parametrize(
    ("overrides", "fix"),
    [
        ("budget_s=10,20", "give it one value"),
        ("tune.memory_gib=-1", "tune.memory_gib=-1"),
        (f"script.path={SCRIPT} train.lr=1", "cannot act on a script"),
        ("train.batch_size=max hardware=h100", "leave hardware out"),
        ("cluster=slurm cluster.time_min=5 budget_s=301", "raise cluster.time_min"),
        ("cluster=external", "cluster=local, slurm"),
        ("task=collectives world_size=2,4", "sweep it with -m"),
        ("train.batch_size=max train.global_batch_size=8", "only one of them"),
        ("hydra/sweeper=optuna", "remove hydra/sweeper"),
    ],
)
def test_bad_input_names_its_fix(command, overrides, fix):
    status, _, errors = command("tune", *overrides.split())
    assert status == 2 and fix in errors and not Path("outputs").exists()
