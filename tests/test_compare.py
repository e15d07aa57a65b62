import json
import math
import random
import shutil

import numpy as np
import pytest
from conftest import edit_result
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from expbench.analysis.ratio import Ratio

sides = st.lists(st.integers(100, 400), min_size=2, max_size=12, unique=True)


@given(sides, sides, st.integers(1, 20))
def test_the_interval_is_scipys_welch_interval(a, b, pairs):
    test = stats.ttest_ind(np.log(b), np.log(a), equal_var=False)
    low, high = test.confidence_interval(1 - 0.05 / pairs)
    ours = [math.log(end) for end in Ratio(a, b, pairs).interval]
    assert sum(ours) == pytest.approx(low + high, abs=1e-9)
    # Between 1 and 2 degrees of freedom ours is interpolated, and errs on the wide side.
    assert 0.999 < (ours[1] - ours[0]) / (high - low) < (1.04 if test.df > 2 else 1.25)


def test_identical_jobs_are_seldom_told_apart():
    chance = random.Random(0)

    def launches():
        return [chance.lognormvariate(3, 0.16) for _ in range(3)]

    verdicts = [Ratio(launches(), launches()).verdict(0.05) for _ in range(2000)]
    assert 20 < verdicts.count("faster") + verdicts.count("slower") <= 100


@pytest.mark.parametrize(
    ("b", "verdict"),
    [
        ([120, 121, 119], "slower"),
        ([80, 81, 79], "faster"),
        ([101, 102, 100], "same"),
        ([90, 100, 125], "inconclusive"),
        ([200], "inconclusive"),
    ],
)
def test_verdicts(b, verdict):
    assert Ratio([100, 101, 99], b).verdict(0.05) == verdict


def test_the_launches_asked_for_would_settle_it():
    def spread(middle, count):
        scores = stats.zscore(np.arange(count), ddof=1)
        return list(middle * np.exp(0.1 * scores))

    needed = Ratio(spread(100, 3), spread(110, 3)).launches_to_settle(0.05)
    verdicts = [Ratio(spread(100, n), spread(110, n)).verdict(0.05) for n in (needed - 1, needed)]
    assert verdicts == ["inconclusive", "slower"]


def with_times(directory, ms):
    def change(content):
        for launch, jitter in zip(content["launches"], (0.999, 1, 1.001), strict=True):
            launch["step_ms"] = [ms * jitter] * len(launch["step_ms"])

    edit_result(directory, change)


@pytest.fixture
def sweeps(stored, tmp_path):
    """B has its jobs in other folders, another torch, and its job of ddp on 2 ranks is slower."""
    for job in "0123":
        with_times(stored / job, 10)
    other = shutil.copytree(stored, tmp_path / "b")
    with_times(other / "1", 12)
    edit_result(other / "1", lambda each: each["environment"]["versions"].update(torch="9|<b>"))
    (other / "1").rename(other / "7")
    return stored, other


def test_sweeps_are_paired_by_configuration(sweeps, cli, without_torch):
    pairs = json.loads(cli("compare", *sweeps, "--json", env=without_torch).stdout)["pairs"]
    (slower,) = [pair for pair in pairs if pair["verdict"] != "same"]
    assert len(pairs) == 4 and (slower["a"], slower["b"], slower["verdict"]) == ("1", "7", "slower")
    assert slower["ci95"][0] < slower["ratio"] == pytest.approx(1.2)
    assert slower["environment"]["versions.torch"][1] == "9|<b>"
    assert list(slower["moved_ms"])[:3] == ["compute", "exposed communication", "idle"]


def test_the_gate_trips_past_its_limit_or_when_a_job_breaks(sweeps, cli):
    a, b = sweeps
    statuses = [
        cli("compare", *order, "--fail-slower", limit).returncode
        for order, limit in [((a, b), "5"), ((a, b), "25"), ((b, a), "5")]
    ]
    assert statuses == [1, 0, 0]
    edit_result(b / "0", lambda each: each.update(status="oom"))
    assert cli("compare", a, b, "--fail-slower", "25").returncode == 1
    assert cli("compare", a, b, "--fail-slower", "nan").returncode == 2


def test_two_runs_are_compared_whatever_differs_and_markdown_is_safe(sweeps, cli):
    text = cli("compare", sweeps[0] / "0", sweeps[1] / "7", "--markdown").stdout
    assert "| slower | 1.200 |" in text and "world_size is 1 in A and 2 in B" in text
    assert "not the same work" in text and "<b>" not in text
