"""A folder of each kind that is newer than the first release. They are never edited."""

import json
import shutil

import msgspec
import pytest

import expbench
from expbench.tune.outcome import Tuning
from support.jobs import edit_result
from support.paths import STORED


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(STORED / name, tmp_path / name)


@pytest.mark.parametrize(("name", "jobs"), [("ab", 2), ("auto", 2), ("script", 1), ("tune", 4)])
def test_it_opens_whole_and_has_nothing_left_to_run(copy, command, name, jobs):
    folder = copy(name)
    results = expbench.load(folder)
    assert [bool(each.status == "ok" and each.step_ms) for each in results] == [True] * jobs
    for subcommand in ("status", "report", "resume"):
        status, _, errors = command(subcommand, folder)
        assert (status, errors) == (0, "")
    assert (folder / "report.html").exists() and expbench.load(folder) == results


@pytest.mark.parametrize("name", ["version1", "ab", "auto", "script", "tune"])
def test_migrating_keeps_every_stored_figure(name):
    for result in expbench.load(STORED / name):
        file = next(
            (STORED / name / result.name).glob("result.json"), STORED / name / "result.json"
        )
        stored = json.loads(file.read_text())
        assert (stored["schema_version"], result.schema_version) == (1, 3)
        for section in ("model", "throughput", "memory"):
            assert (
                stored[section].items()
                <= msgspec.json.decode(msgspec.json.encode(getattr(result, section))).items()
            )
        if rate := result.throughput.tokens_per_s:
            assert result.throughput.tokens_per_step == pytest.approx(
                rate * getattr(result.step_ms, result.step_ms.basis) / 1000
            )
        assert any("DataLoaders" in note for note in result.notes) == (name == "script")


def test_stored_tokens_that_may_include_padding_are_not_compared(copy, command):
    folder = copy("ab")
    for side in "AB":
        edit_result(folder / side, lambda each: each["model"].update(tokens_per_sample=None))
        edit_result(folder / side, lambda each: each["throughput"].update(tokens_per_s=5.0))
    (pair,) = json.loads(command("compare", folder / "A", folder / "B", "--json")[1])["pairs"]
    assert pair["unit"] == "sample" and "may include padding" in " ".join(pair["warnings"])


def test_a_search_keeps_its_answer_and_its_winner_exports(copy, command):
    folder = copy("tune")
    tuning = Tuning.read(folder)
    assert tuning.best.overrides["train.microbatches"] == "1" and tuning.gain.value > 1
    assert tuning.best.verification.passed
    assert [tuning.space.job(n).microbatches for n in range(2)] == [8, 1]
    assert command("export", folder / tuning.best.name, "--output", "fast.py")[0] == 0


def test_export_takes_the_winner_of_a_search_and_not_its_luckiest_launch(copy, command):
    folder = copy("tune")
    edit_result(folder / "1", lambda result: result["launches"][0].update(step_ms=[1, 1, 1]))
    assert command("export", folder, "--output", "fast.py")[0] == 0
    assert command("export", folder / "2", "--output", "fast.py")[0] == 0  # so it is the same file
    assert command("export", folder / "1", "--output", "fast.py")[0] == 2


def test_a_search_offers_only_an_export_that_would_not_be_refused(copy, command):
    folder = copy("tune")
    assert "As a script: expbench export tune/2 " in command("report", folder)[1]
    edit_result(folder / "2", lambda result: result["config"]["parallelism"].update(pp=2))
    assert "that can: expbench export tune/0 " in command("report", folder)[1]


def test_a_calibrated_profile_still_predicts():
    profile = f"hardware.file='{STORED / 'profile.yaml'}'"
    (job,) = expbench.predict([profile, "model=toy", "world_size=2"])
    assert job.status == "ok" and job.step_ms > 0


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("command", "ok", "top operators of rank 0"),
        ("oom", "oom", "A request for 1.00 GiB"),
        ("watch", "ok", "60 steps on 1 rank"),
        ("script_tune/0", "ok", "recomputes forward in backward"),
    ],
)
def test_a_folder_of_format_3_opens_whole(copy, command, name, status, words):
    folder = copy("version3") / name
    for subcommand in ("status", "report", "analyze"):
        done = command(subcommand, folder)
        assert done.returncode == 0 and "damaged" not in done.stderr
    assert words in done.stdout
    runs = json.loads(command("list", "version3", "--json").stdout)["runs"]
    (run,) = (each for each in runs if each["folder"].endswith(f"/{name.partition('/')[0]}"))
    assert run["status"] == status and " -- python " in run["command"]


def test_a_search_of_a_script_keeps_its_changes_and_exports_them(copy, command):
    folder = copy("version3/script_tune")
    assert "share of the gain" in command("report", folder).stdout
    status, output, errors = command("export", folder, "--output", "speedups.py")
    assert status == 0 and "turn off activation checkpointing" in output, errors
