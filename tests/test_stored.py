"""A folder of each kind that is newer than the first release. They are never edited."""

import shutil
from pathlib import Path

import pytest
from conftest import edit_result

import expbench
from expbench.analysis.tuning import Tuning

STORED = Path(__file__).parent / "stored"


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


def test_a_search_keeps_its_answer_and_its_winner_exports(copy, command):
    folder = copy("tune")
    tuning = Tuning.read(folder)
    assert tuning.best.overrides["train.microbatches"] == "1" and tuning.gain.value > 1
    assert tuning.best.verification.passed
    assert [tuning.space.job(n).microbatches for n in range(2)] == [8, 1]
    assert command("export", folder / tuning.best.name, "--output", "fast.py")[0] == 0


def test_export_names_the_winner_of_a_search_and_not_its_luckiest_launch(copy, command):
    folder = copy("tune")
    edit_result(folder / "1", lambda result: result["launches"][0].update(step_ms=[1, 1, 1]))
    assert f"the fastest is {folder / '2'})" in command("export", folder, "--output", "fast.py")[2]


def test_a_search_offers_only_an_export_that_would_not_be_refused(copy, command):
    folder = copy("tune")
    assert f"As a script: expbench export {folder / '2'} " in command("report", folder)[1]
    edit_result(folder / "2", lambda result: result["config"]["parallelism"].update(pp=2))
    assert f"that can: expbench export {folder / '0'} " in command("report", folder)[1]


def test_a_calibrated_profile_still_predicts():
    profile = f"hardware.file='{STORED / 'profile.yaml'}'"
    (job,) = expbench.predict([profile, "model=toy", "world_size=2"])
    assert job.status == "ok" and job.step_ms > 0
