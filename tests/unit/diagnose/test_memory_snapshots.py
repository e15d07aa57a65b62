"""`analyze` and `compare` on memory snapshots: other people's, planted ones, and damaged ones."""

import gzip
import json
import os
import pickle
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from expbench.cli import main
from expbench.diagnose.memory.device import diagnose_device
from expbench.diagnose.memory.history import read_histories
from expbench.system.code import is_users
from support.marks import needs_browser
from support.pages import HOSTILE, opened, texts
from support.planted_snapshots import MIB, MODULE_CALL, TORCH, Allocator, segment, train, write

PUBLIC = os.environ.get("EXPBENCH_TEST_SNAPSHOTS", "")
needs_public = pytest.mark.skipif(not PUBLIC, reason="EXPBENCH_TEST_SNAPSHOTS names no folder")


@pytest.fixture
def run(capfd, monkeypatch):
    monkeypatch.setattr("expbench.cli.interrupt_on_signals", lambda: None)

    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        printed = capfd.readouterr()
        if "--json" in arguments:
            return json.loads(printed.out)
        return printed.err if status else printed.out

    return run


def diagnosed(snapshot):
    (history,) = read_histories(snapshot)
    return diagnose_device(history, None, "snapshot.pickle", 1)


def in_mib(sizes):
    return {name: size / MIB for name, size in sizes.items() if size}


def by_line(sites):
    return in_mib({f"{Path(site.file).name}:{site.line}": site.bytes for site in sites})


@needs_public
@pytest.mark.parametrize(
    ("name", "peak", "before", "line", "holds", "saving"),
    [
        ("output", 2255398598, 466, "foo.py:1483", 99091130, None),
        ("medium_256", 9103544320, 5095403520, "model.py:39", 846266368, "fused_attention"),
        ("vanilla", 1048584196, 0, "profile_vanilla_ce.py:10", 262144002, "chunked_loss"),
        ("liger", 262163464, 0, "profile_liger_ce.py:8", 262144000, None),
    ],
)
def test_public_snapshots(run, name, peak, before, line, holds, saving):
    (file,) = Path(PUBLIC).glob(f"{name}*")
    memory = run("analyze", file, "--json")["memory"]
    assert (memory["peak_bytes"], memory["before_history_bytes"]) == (peak, before)
    top = memory["top_sites"][0]
    assert (f"{Path(top['file']).name}:{top['line']}", top["bytes"]) == (line, holds)
    assert sum(memory["by_category"].values()) == peak and memory["oom_request_bytes"] is None
    assert max(map(sum, zip(*memory["timeline"]["bytes"].values(), strict=True))) == peak
    assert next((each["kind"] for each in memory["savings"]), None) == saving


@needs_public
def test_a_chunked_loss_is_estimated_near_what_a_fused_one_really_took(run):
    vanilla, liger = (next(Path(PUBLIC).glob(f"{name}*")) for name in ("vanilla", "liger"))
    found = run("compare", vanilla, liger, "--json")
    assert found["peak_change_bytes"] == 262163464 - 1048584196
    assert 1 < found["a"]["savings"][0]["bytes_left"] / found["b"]["peak_bytes"] < 1.5


@pytest.mark.parametrize("is_annotated", [True, False])
def test_the_peak_is_divided_by_category_and_by_line(is_annotated):
    memory = diagnosed(train(is_annotated=is_annotated).snapshot())
    assert in_mib(memory.by_category) == {
        **{"parameters": 40, "optimizer_state": 80, "activations": 120},
        **{"gradients": 10, "temporary": 2},
    }
    assert by_line(memory.top_sites) == {"model.py:12": 120, "mine.py:7": 80, "model.py:5": 40}
    assert (memory.peak_bytes, memory.no_line_bytes) == (252 * MIB, 12 * MIB)
    assert (memory.growth.bytes_per_step, memory.growth.is_steady) == (0, False)
    assert not memory.ran_out and not memory.notes


@pytest.mark.parametrize("is_annotated", [True, False])
def test_a_leak_is_found_with_its_line(run, tmp_path, is_annotated):
    file = write(tmp_path / "a.pickle", train(6, 3 * MIB, is_annotated=is_annotated).snapshot())
    found = run("analyze", file, "--json")
    growth = found["memory"]["growth"]
    assert growth["bytes_per_step"] == 3 * MIB
    assert [(x["line"], x["bytes"]) for x in growth["top_sites"]] == [(25, 3 * MIB)]
    assert [each["kind"] for each in found["findings"]] == ["memory_growth"]


def test_a_leak_keeps_its_rate_when_annotations_outlast_the_history():
    growth = diagnosed(train(steps=40, leak=3 * MIB).snapshot(max_entries=500)).growth
    assert (growth.bytes_per_step, growth.is_steady) == (3 * MIB, True)
    assert growth.steps < 10


def test_sgds_momentum_is_its_state():
    gpu = train(steps=1)
    with gpu.annotated("Optimizer.step#SGD.step"):
        gpu.alloc(500 * MIB, (f"{TORCH}/optim/sgd.py", 420, "_multi_tensor_sgd"))
    gpu.alloc(MIB, ("/job/model.py", 11, "forward"), MODULE_CALL)
    assert diagnosed(gpu.snapshot()).by_category["optimizer_state"] == 580 * MIB


def test_a_failure_is_explained_as_things_were_before_the_exception_freed_them(run, tmp_path):
    file = write(tmp_path / "a.pickle", train(fails_in_step=1).snapshot())
    found = run("analyze", file, "--json")
    memory = found["memory"]
    assert [each["kind"] for each in found["findings"]] == ["out_of_memory"]
    assert (memory["oom_request_bytes"], memory["oom_site"]["line"]) == (30 * MIB, 12)
    assert (memory["held_bytes"], memory["capacity_bytes"]) == (211 * MIB, 219 * MIB)
    assert (memory["top_sites"][0]["line"], memory["top_sites"][0]["bytes"]) == (12, 90 * MIB)
    first = memory["savings"][0]
    assert (first["kind"], first["bytes_left"]) == ("microbatches", (120 + 121 / 2) * MIB)
    assert "Split each batch into 2 microbatches" in run("analyze", file).split("───")[0]


def test_a_failure_that_the_program_survived_does_not_replace_the_peak():
    gpu = train()
    gpu.events.insert(20, {"action": "oom", "size": 1 << 40, "device_free": 0, "frames": []})
    memory = diagnosed(gpu.snapshot())
    assert memory.ran_out and memory.held_bytes == 252 * MIB and "went on" in memory.notes[0]


def test_what_cannot_be_seen_is_unknown():
    bare = diagnosed(train(has_frames=False, is_annotated=False).snapshot())
    assert in_mib(bare.by_category) == {"unknown": 252} and bare.growth is None
    assert bare.top_sites == [] and "no Python stacks" in bare.notes[0]
    state = diagnosed({"segments": train().snapshot()["segments"]})
    assert in_mib(state.by_category)["parameters"] == 40 and "no history" in state.notes[0]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(-5, 2000), min_size=1, max_size=40), st.integers(1, 150))
def test_the_peak_of_any_truncated_history_is_what_was_live(program, max_entries):
    gpu, levels = Allocator(), {}
    gpu.alloc(1)
    for number in program:
        if number > 0:
            gpu.alloc(number, ("/job/a.py", number % 3, "f"))
        elif len(gpu.live) > 1:
            gpu.free(list(gpu.live)[1:][number % (len(gpu.live) - 1)])
    live = {}
    for index, event in enumerate(gpu.events):
        if event["action"] == "alloc":
            live[event["addr"]] = event["size"]
        elif event["action"] == "free_completed":
            del live[event["addr"]]
        levels[index] = sum(live.values())
    memory = diagnosed(gpu.snapshot(max_entries))
    assert memory.peak_bytes == max(list(levels.values())[-max_entries - 1 :])
    assert sum(site.bytes for site in memory.top_sites) + memory.no_line_bytes == memory.peak_bytes


@pytest.mark.parametrize(("is_expandable", "largest"), [(False, 60), (True, 100)])
def test_free_blocks_join_only_across_the_parts_of_an_expandable_segment(is_expandable, largest):
    first = segment(0, [(10 * MIB, []), (40 * MIB, None)], is_expandable=is_expandable)
    second = segment(50 * MIB, [(60 * MIB, None), (5 * MIB, [])], is_expandable=is_expandable)
    # This one was given back after the failure.
    release = "segment_unmap" if is_expandable else "segment_free"
    events = [
        {"action": "oom", "size": 110 * MIB, "device_free": 0},
        {"action": release, "addr": 1 << 40, "size": 20 * MIB},
    ]
    memory = diagnosed({"segments": [first, second], "device_traces": [events]})
    free = memory.fragmentation
    assert (free.reserved_bytes, free.free_bytes) == (135 * MIB, 120 * MIB)
    assert free.largest_free_bytes == largest * MIB and memory.is_fragmented
    assert any(x.kind == "expandable_segments" for x in memory.savings) != is_expandable


def test_a_folder_shows_the_rank_that_ran_out_and_names_a_damaged_file(run, tmp_path):
    both = train(layers=8, device=1).snapshot()
    both["device_traces"][0] = train().events
    write(tmp_path / "rank0.pickle", both)
    failed = pickle.dumps(train(fails_in_step=1, device=3).snapshot())
    (tmp_path / "rank3.pickle.gz").write_bytes(gzip.compress(failed))
    (tmp_path / "rank4.pickle").touch()
    (tmp_path / "config.json").write_text("{}")
    found = run("analyze", tmp_path, "--json")
    assert (found["memory"]["rank"], found["findings"][0]["rank"]) == (3, 3)
    devices = [(x["rank"], x["device"], x["peak_bytes"] // MIB) for x in found["memory"]["devices"]]
    assert devices == [(0, "cuda:0", 252), (0, "cuda:1", 492), (3, "cuda:3", 211)]
    assert "rank4.pickle is empty" in found["warnings"][0]
    assert "over the 3 ranks" in json.dumps(found["memory"]["savings"])


def test_compare_gives_the_change_of_each_line(run, tmp_path):
    a, b = (write(tmp_path / f"{n}.pickle", train(layers=n).snapshot()) for n in (4, 6))
    found = run("compare", a, b, "--json")
    assert found["peak_change_bytes"] == 120 * MIB
    assert (found["sites"][0]["name"], found["sites"][0]["change_bytes"]) == (
        "model.py:12",
        60 * MIB,
    )
    assert "120 MiB more" in run("compare", a, b)
    assert "is not a memory snapshot" in run("compare", a, __file__, status=2)
    assert "no step time" in run("compare", a, b, "--fail-slower=5", status=2)


class Touch:
    def __reduce__(self):
        return os.mkdir, ("pwned",)


def events(*entries):
    return pickle.dumps({"segments": [], "device_traces": [list(entries)]})


GOOD = pickle.dumps(train().snapshot())
BAD_FILES = {
    "refers to code": pickle.dumps({"segments": [Touch()]}),
    "is empty": b"",
    "is not a pickle": b"<html>Sign in</html>",
    "cut short": GOOD[: len(GOOD) // 2],
    "cut short or damaged": gzip.compress(GOOD)[:-20],
    "expands over": gzip.compress(b"\x80" * (1 << 20)) * 100,
    "far more memory": b"\x80\x04Nr\xff\xff\xff\x7f.",
    "but not a memory snapshot": pickle.dumps({"weights": 1}),
    "shows no allocation": events(),
    "lacks 'addr'": events({"action": "alloc", "size": 1}),
    "impossible": events({"action": "alloc", "addr": 1, "size": -1}),
    "not a memory snapshot of torch": events({"action": "alloc", "addr": 1, "size": 1 << 70}),
    "snapshot of torch": events({"action": "alloc", "addr": 1, "size": 1, "frames": [[]]}),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused(run, tmp_path, monkeypatch, message):
    monkeypatch.chdir(tmp_path)
    Path("a.pickle").write_bytes(BAD_FILES[message])
    assert message in run("analyze", "a.pickle", status=2)
    assert not Path("pwned").exists()


def test_a_huge_file_is_refused_unread(run, tmp_path):
    with (tmp_path / "a.pickle").open("wb") as file:
        file.truncate(3 << 30)
    assert "over the limit of 2 GiB" in run("analyze", file.name, status=2)


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        *((x, True) for x in ("train.py", "/home/torch/train.py", "/src/expbench/mine.py")),
        *((x, True) for x in ("<ipython-input-3-ab>", "/home/lib/model.py", r"C:\job\train.py")),
        *((x, False) for x in (f"{TORCH}/functional.py", "/src/pytorch/torch/nn/functional.py")),
        *((x, False) for x in ("/usr/lib/python3/dist-packages/a.py", "/usr/lib/python3.10/os.py")),
        *(
            (x, False)
            for x in ("/tmp/torchinductor_me/ab/c.py", "<frozen runpy>", "/v/bin/torchrun")
        ),
        *((x, False) for x in (r"C:\v\Lib\site-packages\a.py", "/a/expbench/script/process.py")),
    ],
)
def test_which_files_are_the_users(file, expected):
    assert is_users(file) == expected


@needs_browser
def test_the_page_draws_the_timeline_and_keeps_names_as_text(run, tmp_path, browser):
    gpu = train()
    gpu.alloc(500 * MIB, ("/job/a.py", 1, HOSTILE[0]), MODULE_CALL)
    run("analyze", write(tmp_path / "a.pickle", gpu.snapshot()), "--html", tmp_path / "report.html")
    opened(browser, tmp_path)
    assert HOSTILE[0] in texts(browser, "table.sites td") and browser.title != "pwned"
    assert {"activations", "gradients", "reserved"} <= set(texts(browser, ".legendtext"))
