"""`analyze` on folders of flight-recorder dumps: public ones, damaged ones, and other files."""

import json
import os
import pickle
import random
import shutil
from pathlib import Path

import pytest

from expbench.cli import main
from expbench.diagnose.hangs.files import find_dumps, rank_of
from expbench.diagnose.hangs.rule import diagnose_hang
from support.planted_dumps import dump, entry, hung_mesh, save

PUBLIC = os.environ.get("EXPBENCH_TEST_FLIGHT_RECORDER")
HUNG = hung_mesh((2, 2), [0, 1] * 4, {2: 3})


@pytest.fixture
def analyze(capfd, monkeypatch):
    monkeypatch.setattr("expbench.cli.interrupt_on_signals", lambda: None)

    def run(path, *flags, status=0):
        assert main(["analyze", str(path), *map(str, flags)]) == status
        out, errors = capfd.readouterr()
        return json.loads(out) if "--json" in flags else out + errors

    return run


@pytest.mark.skipif(not PUBLIC, reason="needs EXPBENCH_TEST_FLIGHT_RECORDER")
@pytest.mark.parametrize(
    ("job", "culprits"), [("gpu_error_1st", [12, 14]), ("lock_gil_1st", [9, 14])]
)
def test_public_hangs(analyze, job, culprits, tmp_path):
    found = analyze(Path(PUBLIC, job), "--json")
    assert found["hang"]["culprit_ranks"] == culprits and not found["warnings"]
    assert [(each["kind"], each["rank"]) for each in found["findings"]] == [
        ("hang", rank) for rank in culprits
    ]
    for rank in [0, 8, 12, 13, 14, 15]:
        shutil.copy(Path(PUBLIC, job, f"_dump_{rank}"), tmp_path)
    assert set(analyze(tmp_path, "--json")["hang"]["culprit_ranks"]) == set(culprits) - {9}


@pytest.mark.parametrize("as_json", [False, True])
def test_every_format_names_the_culprit_and_other_files_are_ignored(analyze, tmp_path, as_json):
    folder = save(HUNG, tmp_path / "dumps", as_json)
    (folder / "rank_1.log").write_text('Watchdog timeout: {"collective_seq_id": 2}')
    (folder / "config_2.json").write_text('{"lr": 1}')
    (folder / "checkpoint_7.pkl").write_bytes(pickle.dumps(Path("weights")))
    os.mkfifo(folder / "nccl_trace_rank_9.pipe")
    found = analyze(folder, "--json", "--html", tmp_path / "page.html")
    assert found["hang"]["culprit_ranks"] == [2] and found["world_size"] == 4
    assert not found["warnings"]
    assert "Culprit: rank 2" in analyze(folder)
    assert "Culprit: rank 2" in (tmp_path / "page.html").read_text()


def test_one_dump_says_where_its_rank_waits_and_blames_nobody(analyze, tmp_path):
    hang = analyze(save(HUNG, tmp_path) / "nccl_trace_rank_3", "--json")["hang"]
    assert (hang["culprit_ranks"], hang["missing_ranks"]) == ([], [0, 1, 2])
    assert (hang["collective"], hang["sequence_number"]) == ("all_reduce", 2)


def test_a_dumps_text_stays_text_in_the_page(analyze, tmp_path):
    own = [entry(1, "scheduled", process_group=("0", "<script>alert(1)</script>"))]
    folder = save({0: [dump(own)], 1: [dump([])]}, tmp_path / "dumps")
    analyze(folder, "--html", tmp_path / "page.html")
    assert "&lt;script&gt;alert" in (tmp_path / "page.html").read_text()


BAD = {
    "code": (b"\x80\x02cos\nmkdir\n(Vran\ntR.", "refers to code ('os.mkdir')"),
    "cut": (pickle.dumps(HUNG[1][0])[:-40], "cut short"),
    "empty": (b"", "cut short"),
    "foreign": (pickle.dumps({"entries": [1, 2]}), "is not a dump"),
    "memory": (b"\x80\x02Nr\xff\xff\xff\x7f.", "more memory"),  # a memo of 2**32 objects
    "time": (b"\x80\x02})" + b"2\x86" * 60 + b"Ns.", "took too long"),  # hashes 2**60 tuples
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_is_reported_and_left_out(analyze, tmp_path, monkeypatch, kind):
    content, words = BAD[kind]
    monkeypatch.chdir(tmp_path)
    if kind == "time":
        monkeypatch.setattr("expbench.system.untrusted._CPU_S", 0.5)
    bad = save(HUNG, tmp_path) / "nccl_trace_rank_1"
    bad.write_bytes(content)
    found = analyze(tmp_path, "--json")
    assert (found["hang"]["culprit_ranks"], found["hang"]["missing_ranks"]) == ([2], [1])
    (warning,) = found["warnings"]
    assert bad.name in warning and words in warning and not (tmp_path / "ran").exists()


def test_a_huge_file_is_refused_unread(analyze, tmp_path):
    with (tmp_path / "nccl_trace_rank_0").open("wb") as file:
        file.truncate(1 << 33)
    assert "over the limit" in analyze(tmp_path, status=2)


def test_the_newer_of_a_ranks_two_dumps_is_used(analyze, tmp_path):
    save({0: [dump([entry(1, time_created_ns=9)])], 1: [dump([entry(1)])]}, tmp_path)
    save({0: [dump([entry(1, "scheduled", time_created_ns=1)])]}, tmp_path, as_json=True)
    found = analyze(tmp_path, "--json")
    assert not found["findings"] and "several dumps of rank 0" in found["warnings"][0]


def test_a_trace_is_not_taken_for_a_dump(tmp_path):
    trace = {"distributedInfo": {"pg_config": [{"pg_name": "0"}]}, "traceEvents": []}
    for name in ("rank0.json", "trace_rank_1"):
        (tmp_path / name).write_text(json.dumps(trace))
    assert not find_dumps(tmp_path)


@pytest.mark.parametrize("name", ["_dump_3", "fr3.json", "job77_rank3_try2.pkl", "node1-RANK-003"])
def test_the_rank_is_read_from_the_name(name):
    assert rank_of(Path(name)) == 3


def test_no_value_in_any_field_raises():
    chance = random.Random(0)
    values = [None, -1, 1 << 70, 1.5, "", "x", "²", [], [[]], [["x"]], {}, {"a": 1}, True]
    for _ in range(500):
        dumps = pickle.loads(pickle.dumps(HUNG))
        own = dumps[chance.randrange(4)][0]
        part = chance.choice([own, own["entries"][-1], own["pg_config"], own["pg_config"]["0"]])
        part[chance.choice([*part, "frames", "pg_status"])] = chance.choice(values)
        assert diagnose_hang(dumps).message
