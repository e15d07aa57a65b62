"""`expbench list`, and the commands that are given a folder of runs."""

import csv
import json
import shlex
import shutil
from datetime import datetime
from pathlib import Path

import pytest

import expbench
from expbench.results.manifest import RootDirectory
from expbench.sweep.kind import Kind
from support.jobs import edit_result
from support.paths import STORED
from support.planted_watch import BEGAN, Job

NEWEST_FIRST = ["script", "auto", "tune", "ab", "version1", "watched"]


@pytest.fixture
def listed(command):
    for name in NEWEST_FIRST[:-1]:
        shutil.copytree(STORED / name, Path("outputs", name))
    Job(ranks=2, steps=40, noise=0).finish(Path("outputs/watched").absolute())

    def run(*arguments):
        status, output, errors = command("list", "--json", *arguments)
        assert status == 0, errors
        return {Path(each["folder"]).name: each for each in json.loads(output)["runs"]}

    return run


def test_every_kind_is_listed_newest_first_with_the_figure_of_its_report(listed):
    runs = listed()
    assert list(runs) == NEWEST_FIRST and {each["status"] for each in runs.values()} == {"ok"}
    assert [each["kind"] for each in runs.values()] == [
        "run",
        "sweep",
        "tune",
        "ab",
        "sweep",
        "watch",
    ]
    assert runs["tune"]["headline"] == "best: 944 samples/s" and runs["tune"]["job"] == "2"
    fastest = max(
        1000 * x.throughput.samples_per_step / x.step_ms.mean for x in expbench.load("outputs/auto")
    )
    assert runs["auto"]["samples_per_s"] == pytest.approx(fastest)
    assert runs["watched"]["step_ms"] == pytest.approx(20, rel=0.01)
    assert datetime.fromisoformat(runs["watched"]["started_at"]).timestamp() == BEGAN
    assert runs["version1"]["jobs"] == {"ok": 4, "skipped": 2}


def test_filters(listed, command):
    edit_result(Path("outputs/auto/1"), lambda x: x.update(status="oom"))
    edit_result(Path("outputs/script"), lambda x: x["environment"].update(git_commit="abc123ff"))
    assert list(listed("--status", "OOM", "failed")) == ["auto"]
    assert list(listed("--kind", "ab", "watch")) == ["ab", "watched"]
    assert list(listed("--commit", "ABC1")) == list(listed("--grep", "Script.Path")) == ["script"]
    assert list(listed("--until", "2026-12-28")) == ["version1", "watched"]
    assert list(listed("--since", "2026-12-28", "-n", "2")) == ["script", "auto"]
    assert list(listed("--since", "5200w")) == NEWEST_FIRST and not listed("--since", "0m")
    assert "That is 1 of 6 runs." in command("list", "--status", "oom").stdout
    assert " 1 oom " in command("list").stdout
    assert command("list", "nowhere").returncode == 2


def test_the_stored_command_lacks_its_secrets_and_nothing_else():
    secret, kind = "hf_AbCdEfGh1234567890", Kind(RootDirectory(Path()))
    sides = [f"+env.HF_TOKEN={secret}", "world_size=1"], ["world_size=2"]
    shared = f"+env={{MY_TOKEN: {secret}}}", "hydra.sweep.dir=named", "repeats=2"
    kind.begin(["ab", *sides, *shared], ["python", "train.py", "--api-key", secret, "--lr=1"])
    _, _, a, b, _, *rest = shlex.split(kind.origin.command)
    assert secret not in kind.origin.command
    assert (shlex.split(a), b) == (["+env.HF_TOKEN=<hidden>", "world_size=1"], "world_size=2")
    assert rest == ["repeats=2", "--", "python", "train.py", "--api-key", "<hidden>", "--lr=1"]


def test_an_unfinished_run_is_running_only_while_its_driver_lives(listed):
    edit_result(Path("outputs/ab/B"), lambda x: x.update(status="running"))
    with RootDirectory(Path("outputs/ab")).held():
        assert listed()["ab"]["status"] == "running"
    assert listed()["ab"]["status"] == "interrupted"


def test_damage_and_other_programs_files_do_not_hide_the_rest(listed, command):
    Path("outputs/auto/0/result.json").write_text('{"status": "o')
    Path("outputs/ab/manifest.json").write_text('{"working_directory": "')
    Path("website").mkdir()
    Path("website/manifest.json").write_text('{"name": "An app"}')
    for name in ("outputs/script/result.json", "outputs/tune/manifest.json"):  # saved by an editor
        Path(name).write_text(Path(name).read_text(), "utf-8-sig", newline="\r\n")
    runs = listed()
    assert {name: each["status"] for name, each in runs.items() if each["status"] != "ok"} == {
        "auto": "damaged"
    }
    assert set(runs) == set(NEWEST_FIRST) - {"ab"}
    assert command("list").stderr.count("damaged") == 1


def test_by_default_it_finds_named_folders_but_searches_no_dataset(listed):
    Path("outputs/ab").rename("named")
    Path("data").mkdir()
    Path("outputs/auto").rename("data/auto")
    assert "named" in listed() and "auto" not in listed() and "auto" in listed(".")


@pytest.mark.parametrize("subcommand", ["list", "report", "status"])
def test_a_folder_of_runs_is_shown_as_a_list_in_100_columns(listed, command, piped, subcommand):
    status, output, _ = command(subcommand, "outputs")
    assert status == 0 and max(map(len, output.splitlines())) <= 100
    assert all(f" outputs/{name} " in output for name in NEWEST_FIRST)


def test_the_csv_has_the_date_and_ab_has_a_first(listed, command):
    edit_result(Path("outputs/ab/A"), lambda x: x["step_ms"].update(mean=999.0))
    output = command("report", "outputs/ab").stdout
    assert output.startswith("\nB is ") or output.startswith("\nIt is not settled")
    assert output.index("\nA ") < output.index("\nB  ")
    with Path("outputs/ab/summary.csv").open() as file:
        a, b = csv.DictReader(file)
    started_at = expbench.load("outputs/ab")[0].launches[0].started_at
    assert (a["job"], b["job"]) == ("A", "B")
    assert datetime.fromisoformat(a["started_at"]).timestamp() == int(started_at)


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("lst", "`expbench list`"),
        ("ls", "`expbench list`"),
        ("Analyse-trace", "`expbench analyze`"),
        ("help", "`expbench --help`"),
        ("train.py", "put `--` before it"),
        ("torchrun", "put `--` before it"),
        ("world_size", "KEY=VALUE"),
    ],
)
def test_a_word_that_is_no_command_gets_the_nearest(command, typed, words):
    status, _, errors = command(typed, "x")
    assert status == 2 and words in errors and "override" not in errors
