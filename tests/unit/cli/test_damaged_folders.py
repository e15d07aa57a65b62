"""The commands that take a folder, when one of its files is damaged or missing."""

import json
import shutil

import pytest

from expbench.cli import main
from expbench.results.manifest import RootDirectory
from expbench.sweep.kind import kind_of
from support.paths import STORED


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that has a copy of each stored run."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(line):
        status = main(line.split())
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("folder", ["auto", "tune"])
@pytest.mark.parametrize("content", [None, '{"ent', "[]"])
def test_report_and_export_do_not_need_the_manifest(run, tmp_path, folder, content):
    lines = [f"report {folder}", f"export {folder} --output fast.py"]
    intact = list(map(run, lines))
    assert [status for status, _ in intact] == [0, 0 if folder == "tune" else 2]
    manifest = tmp_path / folder / "manifest.json"
    manifest.unlink()
    if content:
        manifest.write_text(content)
    assert list(map(run, lines)) == intact
    assert run(f"status {folder}")[0] == 2


def test_export_names_a_job_file_whose_group_is_no_mapping(run, tmp_path):
    (tmp_path / "auto/0/job.yaml").write_text("train: 5")
    status, text = run("export auto/0 --output fast.py")
    assert status == 2
    assert "Cannot read auto/0/job.yaml" in text


def test_resume_names_a_damaged_record(run, tmp_path):
    (tmp_path / "auto/0/samples/launch0/rank0.json").write_text("{")
    status, text = run("resume auto/0 repeats=9")
    assert status == 2
    assert "rank0.json is damaged" in text


def test_status_names_a_damaged_submission_and_report_goes_on(run, tmp_path):
    (tmp_path / "auto/slurm").mkdir()
    (tmp_path / "auto/slurm/1234.json").write_text("{")
    status, text = run("status auto")
    assert status == 2
    assert "1234.json is damaged" in text
    assert run("report auto")[0] == 0


def test_a_calibration_without_its_request_has_a_status_and_no_profile(run, tmp_path):
    file = tmp_path / "auto/manifest.json"
    manifest = json.loads(file.read_text())
    file.write_text(json.dumps(manifest | {"kind": "calibrate"}))
    assert run("status auto")[0] == 0
    status, text = run("resume auto")
    assert status == 2
    assert "calibration.json is missing" in text


@pytest.mark.parametrize(("folder", "name"), [("auto", "sweep"), ("ab", "ab"), ("tune", "tune")])
def test_a_folder_keeps_its_kind_when_its_manifest_is_written_anew(run, tmp_path, folder, name):
    root = RootDirectory(tmp_path / folder)
    before = kind_of(root)
    root.write_manifest(root.read_manifest())
    after = kind_of(root)
    assert before.name == after.name == name
    assert before.options == after.options == ({"limit": None} if name == "ab" else {})
