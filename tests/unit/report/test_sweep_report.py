"""The table, summary.csv and report.html of a stored sweep."""

import csv
import os
import shlex
import shutil
import subprocess
import sys
from statistics import fmean

import pandas
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import expbench
from expbench.compare.ranking import rankings
from expbench.results.directory import RunDirectory
from expbench.sweep.publish import publish
from expbench.sweep.report.answer import conclusions
from expbench.sweep.report.placement import placement_notes
from support.jobs import edit_result
from support.marks import needs_browser
from support.pages import HOSTILE, opened, texts
from support.sandbox import wait_until

IN_ONE_PROCESS = """
import shlex, sys
from expbench.cli import main
for line in sys.argv[1:]:
    print("$", line)
    assert main(shlex.split(line)) == 0, line
"""


def test_a_sweep_of_the_first_release_opens_whole(stored, without_torch):
    results = expbench.load(stored)
    assert [result.status for result in results] == ["ok"] * 4 + ["skipped"] * 2
    traced = results[1]
    assert traced.model.parameters == 220 and len(traced.launches) == 3
    assert traced.memory.timeline and traced.verification.passed and traced.environment.nodes
    assert [rank.rank for rank in traced.diagnosis.ranks] == [0, 1]
    commands = [[name, stored] for name in ("report", "status", "resume")]
    commands += [["compare", stored, stored], ["analyze", stored / "1"]]
    done = subprocess.run(
        [sys.executable, "-c", IN_ONE_PROCESS, *(shlex.join(map(str, each)) for each in commands)],
        env=os.environ | without_torch,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "all_reduce" in done.stdout.partition("$ analyze")[2]


def test_results_go_into_pandas_with_the_columns_of_the_csv(stored, command):
    command("report", stored)
    frame, saved = expbench.load(stored).to_pandas(), pandas.read_csv(stored / "summary.csv")
    assert list(frame.columns) == list(saved.columns)
    fastest_first = frame.samples_per_s.dropna().sort_values(ascending=False)
    assert list(saved.samples_per_s.dropna()) == pytest.approx(list(fastest_first))
    assert list(pandas.DataFrame(expbench.load(stored)).status) == list(frame.status)


def timed(result, *launch_ms):
    for launch, ms, name in zip(result.launches, launch_ms, "abc", strict=True):
        launch.step_ms, launch.round = [ms], name
    result.step_ms.mean, result.throughput.samples_per_step = fmean(launch_ms), 8
    return result


def test_the_answer_names_the_best_its_margin_and_its_ties(stored):
    a, b, c, d, *_ = expbench.load(stored)
    jobs = (
        timed(a, 20, 20.1, 19.9),
        timed(b, 10, 10.1, 9.9),
        timed(c, 9, 11, 14),
        timed(d, 40, 41, 39),
    )
    (answer,) = conclusions(jobs)
    assert answer.headline.startswith("job 1 (") and "800 samples/s" in answer.headline
    assert "13.3% ahead of job 2" in answer.lines[0] and "from job 2:" in answer.lines[1]
    assert answer.lines[2].startswith("At world_size=1: job 2")


def test_a_large_lead_is_a_ratio_and_is_not_called_a_tie(stored):
    a, b, *_ = expbench.load(stored)
    (answer,) = conclusions([timed(a, 10, 10.1, 9.9), timed(b, 1, 129, 900)])
    assert "x as fast as job 1" in answer.lines[0] and "%" not in answer.lines[0].replace("95%", "")
    assert "cannot prove even that lead" in answer.lines[1]


def test_only_jobs_that_do_the_same_work_are_ranked_together(stored):
    a, b, c, d, *_ = expbench.load(stored)
    b.model.sample_shapes = [[99]]
    d.config["parallelism"] |= {"data": "ddp", "comms": False}
    assert sorted(sorted(job.name for job in each.jobs) for each in rankings([a, b, c, d])) == [
        ["0", "2"],
        ["1"],
    ]


def test_a_ranking_across_different_or_shared_nodes_says_so(stored):
    results = expbench.load(stored)
    assert not list(placement_notes(results))
    results[2].environment.nodes[0].name = "elsewhere"
    for result in results[1:3]:
        result.launches[0].started_at = results[0].launches[1].started_at
    apart, together = placement_notes(results)
    assert "job 2: elsewhere" in apart and together.startswith("Jobs 0, 1 shared a node")


@needs_browser
def test_the_page_answers_draws_sorts_and_links(stored, command, browser):
    (stored / "2/result.json").write_text('{"status": "o')
    status, _, errors = command("report", stored)
    assert status == 0 and "2/result.json is damaged" in errors
    opened(browser, stored)
    assert "2/result.json is damaged" in texts(browser, "main > .warning")[0]
    assert texts(browser, ".answer pre")[0].startswith("expbench model=tied")
    titles = " ".join(texts(browser, "figure:has(.main-svg) figcaption"))
    for title in (
        "against world size",
        "efficiency",
        "Memory against",
        "over steps",
        "traced step",
        "Memory over",
    ):
        assert title in titles
    assert sorted(texts(browser, ".textpoint")) == ["job 0", "job 1", "job 3"]
    assert "bucket" not in titles and "model" not in texts(browser, "#jobs th")

    column = texts(browser, "#jobs th").index("step ms") + 1
    for is_descending in (False, True):
        browser.find_element("css selector", f"#jobs th:nth-child({column}) button").click()
        cells = texts(browser, f"#jobs td:nth-child({column})")
        times = list(map(float, cells[:3]))
        assert times == sorted(times, reverse=is_descending) and cells[3:] == ["", ""]

    browser.find_element("link text", "3").click()
    wait_until(lambda: len(texts(browser, "details[open]:target .js-plotly-plot")) == 3, seconds=10)
    links = [
        link.get_dom_attribute("href") for link in browser.find_elements("css selector", ".links a")
    ]
    assert any("traces/" in link for link in links) and all(
        (stored / link).exists() for link in links
    )


@needs_browser
def test_a_users_text_stays_text(stored, command, browser):
    def spoil(content):
        content["overrides"]["note"] = content["config"]["model"]["name"] = HOSTILE[0]
        content["overrides"]["parallelism"] += HOSTILE[0]
        content["warnings"] = [HOSTILE[1]]

    for job in "0123":
        edit_result(stored / job, spoil)
    command("report", stored)
    opened(browser, stored)
    assert browser.title != "pwned" and "x" not in texts(browser, "b, tspan")
    assert HOSTILE[0] in texts(browser, ".answer")[0]
    assert any(HOSTILE[0] in text for text in texts(browser, ".legendtext"))
    with (stored / "summary.csv").open() as file:
        assert next(csv.DictReader(file))["warnings"] == "'=1+1"


@needs_browser
def test_two_hundred_jobs_fit_a_narrow_screen(stored, command, browser):
    for number in range(6, 200):
        (stored / str(number)).mkdir()
        shutil.copy(stored / str(number % 4) / "result.json", stored / str(number))
        edit_result(
            stored / str(number),
            lambda each, n=number: each["overrides"].update({"train.seed": str(n // 4)}),
        )
    command("report", stored)
    browser.set_window_size(500, 900)
    opened(browser, stored)
    assert len(texts(browser, "#jobs tbody tr")) == 200
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    browser.set_window_size(1300, 1000)


def test_tensorboard_has_the_diagnosis_as_markdown(stored):
    result = expbench.load(stored)[1]
    result.warnings, result.warning_kinds = ["<b>careful</b>"], ["other"]
    publish(result, RunDirectory(stored))
    run = EventAccumulator(str(stored / "tensorboard")).Reload()
    tags = run.PluginTagToContent("text")
    text = {tag: run.Tensors(tag)[0].tensor_proto.string_val[0] for tag in tags}
    assert text["warnings"] == b"- &#60;b&#62;careful&#60;/b&#62;" and "error" not in text
    assert text["trace/breakdown"].startswith(b"| rank | step | span ms |")
    assert b"- Straggler: " in text["findings"]
