"""`expbench ab`, with real ranks."""

import json
import sys
import venv
from itertools import groupby, pairwise
from pathlib import Path
from site import getsitepackages

import pytest

import expbench
from support.jobs import custom

SHORT = ("device=cpu", "train.warmup=2", "hydra.run.dir=out")
DIARISTS = (*custom("diarist", file="counted"), "world_size=1", *SHORT)


def sides(tmp_path, a="", b=""):
    diary = f"+model.args.diary={tmp_path}/diary"
    return f"+model.args.name=A {a}", f"+model.args.name=B {b}", diary


@pytest.mark.quiet
def test_both_stay_alive_and_take_turns_and_the_idle_side_does_not_spin(command, tmp_path):
    pair = sides(tmp_path, b="+model.args.ms=30")
    status, output, _ = command("ab", *pair, *DIARISTS, "train.steps=8", "--json")
    (found,) = json.loads(output)["pairs"]
    assert status == 0 and (found["verdict"], found["paired"]) == ("slower", True)
    assert 2 < found["ratio"] < 3 and "the work is not the same" in found["warnings"][0]

    a, b = expbench.load("out")
    assert (a.name, b.name, a.launches[0].turns) == ("A", "B", 8)
    assert len({launch.pids[0] for launch in a.launches + b.launches}) >= 8
    lines = [line.split() for line in (tmp_path / "diary").read_text().splitlines()]
    pids = [str(side.launches[1].pids[0]) for side in (a, b)]
    timed = [line for line in lines if line[1] in pids and int(line[2]) > 2]
    runs = [len(list(run)) for _, run in groupby(line[0] for line in timed)]
    assert len(timed) == 16 and max(runs) == 2
    for first, second in pairwise(timed):  # a step starts only after the other side's sleep
        assert float(second[3]) - float(first[3]) > {"A": 0.01, "B": 0.03}[first[0]]
    first, *_, last = (line for line in timed if line[0] == "A")
    assert float(last[4]) - float(first[4]) < 0.25 * (float(last[3]) - float(first[3]))


@pytest.mark.quiet
def test_the_gate_and_its_markdown(command, tmp_path):
    pair = sides(tmp_path, b="+model.args.ms=40")
    settings = [*DIARISTS, "train.steps=2", "--fail-slower", "20", "--markdown"]
    status, output, _ = command("ab", *pair, *settings)
    assert status == 1 and output.startswith("- B is slower: ")
    assert "\n\n| pair |" in output and "| slower |" in output
    swapped = [each.replace("=out", "=other") for each in settings]
    status, output, _ = command("ab", pair[1], pair[0], pair[2], *swapped)
    assert status == 0 and "| faster |" in output


def test_identical_sides_both_run_and_share_no_traffic_counters(command):
    settings = [*custom("mlp"), *SHORT, "repeats=2", "train.steps=4", "verify=true"]
    status, output, _ = command("ab", "", "", *settings)
    assert status == 0 and "Compared in 2 pairs" in output and "shared a node" not in output
    a, b = expbench.load("out")
    assert a.launches[0].losses == b.launches[1].losses and b.verification.passed
    assert a.communication.predicted_tx_bytes and a.communication.observed_tx_bytes is None


def test_sides_that_do_not_fit_together_alternate_whole_launches(command, tmp_path):
    settings = [*DIARISTS, "+model.args.is_greedy=true", "repeats=2", "train.steps=2", "--json"]
    status, output, _ = command("ab", *sides(tmp_path), *settings)
    (found,) = json.loads(output)["pairs"]
    assert status == 0 and found["paired"] and "whole launches" in " ".join(found["warnings"])
    for result in expbench.load("out"):
        assert [each.turns for each in result.launches] == [0, 0]


@pytest.mark.parametrize(("fault", "outcome"), [("raises", "failed"), ("hangs", "timeout")])
def test_a_side_that_breaks_ends_the_comparison(command, fault, outcome):
    a, b = (" ".join(custom(name, file="faulty")) for name in ("healthy", fault))
    settings = [*SHORT, "train.steps=4", "cluster.step_timeout_s=2", "--json"]
    status, output, _ = command("ab", a, b, *settings)
    (found,) = json.loads(output)["pairs"]
    assert (status, found["statuses"], found["ratio"]) == (1, ["ok", outcome], None)


def test_collectives_are_compared_size_by_size(command):
    settings = ["task=collectives", "collectives.ops=broadcast", "collectives.sizes_mb=[1,2]"]
    _, output, _ = command("ab", "", "stock=true", *settings, "device=cpu", "repeats=2", "--json")
    assert [pair["ratio"] > 0 for pair in json.loads(output)["pairs"]] == [True, True]


def test_each_side_can_have_its_own_python(command, tmp_path):
    venv.create("new", symlinks=True)
    (packages,) = Path("new").glob("lib/python*/site-packages")
    pair = f"cluster.python={sys.executable}", "cluster.python=new/bin/python"
    settings = [*custom("interpreter", file="probes"), *SHORT, "repeats=1", "train.steps=2"]
    status, _, errors = command("ab", *pair, *settings)
    assert status == 2 and "install them in that environment" in errors
    assert not Path("out").exists()

    (packages / "ours.pth").write_text(f"import site; site.addsitedir({getsitepackages()[0]!r})")
    assert command("ab", *pair, *settings)[0] == 0
    for side, prefix in (("A", sys.prefix), ("B", tmp_path / "new")):
        assert f"prefix {prefix}\n" in Path(f"out/{side}/logs/rank1.log").read_text()
