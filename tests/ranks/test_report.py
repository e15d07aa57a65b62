"""The report of sweeps that really run."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import expbench
from support.jobs import custom, quick
from support.marks import needs_browser
from support.pages import opened, texts
from support.paths import FACTORIES


def test_the_command_in_the_answer_runs_the_same_job(bench, command):
    best, _ = bench(*custom("mlp"), "+model.args.width=8,16", "world_size=1")
    assert (bench.directory / "report.html").exists() and (bench.directory / "summary.csv").exists()
    again = f"hydra.run.dir='{bench.directory}/again'"
    assert command(*shlex.split(best.command)[1:], again)[0] == 0
    assert expbench.load(bench.directory / "again")[0].launches[0].losses == best.launches[0].losses


@needs_browser
@pytest.mark.parametrize(
    ("settings", "titles"),
    [
        (
            "model=tied parallelism.bucket_cap_mb=1,2 compiler=eager,aot_eager world_size=1",
            ["against bucket size", "Speed-up", "pay back", "compile time"],
        ),
        (
            "-m task=collectives collectives.ops=broadcast collectives.sizes_mb=[0.1,1]",
            ["broadcast"],
        ),
    ],
)
def test_charts_follow_what_was_swept(bench, browser, settings, titles):
    bench(*settings.split())
    opened(browser, bench.directory)
    drawn = " ".join(texts(browser, "figure:has(.point) figcaption"))
    assert all(title in drawn for title in titles) and "world size" not in drawn


def test_a_piped_sweep_is_short_leads_with_its_answer_and_is_listed_as_typed(command, piped):
    sweep = ["-m", *quick(*custom("mlp"), "train.microbatches=1,2", "world_size=1", "repeats=6")]
    secret = "+env.HF_TOKEN=hf_" + "s3cret" * 6
    status, output, _ = command(*sweep, secret, "hydra.sweep.dir=out")
    progress, answer, *_ = output.split("\n\n")
    assert status == 0 and progress.count("launch") <= 3 and answer.startswith("Fastest for ")
    assert all(len(x) <= 100 for x in output.splitlines() if "factories" not in x)
    (run,) = json.loads(command("list", "--json").stdout)["runs"]
    *typed, hidden = shlex.split(run["command"])[1:]
    assert typed == sweep and hidden.startswith("+env.HF_TOKEN=") and "s3cret" not in hidden


def test_export_says_if_the_factory_has_changed(job_of, bench, export, tmp_path):
    factory = Path(shutil.copy(FACTORIES / "plain.py", tmp_path / "mine.py"))
    job_of(f"model.factory={factory}:mlp", "world_size=1")
    factory.touch()
    assert "has changed" not in export(bench.directory, "one.py")[1]
    factory.write_text(factory.read_text().replace("depth=3", "depth=4"))
    assert f"{factory} has changed since the job ran" in export(bench.directory, "two.py")[1]
