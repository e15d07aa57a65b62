"""Each kind of page in a real browser: what it says has to agree with what it draws."""

import json
import re
import shutil
from itertools import combinations

import pytest

import expbench
from expbench.prediction.report import prediction_document
from expbench.report.html import write_page
from expbench.results.prediction import BREAKDOWN, Prediction
from expbench.tune.outcome import Tuning
from support.jobs import edit_result
from support.marks import needs_browser
from support.pages import opened, rows, texts
from support.paths import STORED
from support.sandbox import wait_until
from support.simulated_gpu import GEMM, Gpu

pytestmark = needs_browser
AT_THE_TOP = "return document.elementFromPoint(innerWidth / 2, 15).closest('details')?.id"


@pytest.fixture
def page(command, browser, tmp_path):
    def show(*arguments):
        status, _, errors = command(*arguments, "--html", "report.html")
        assert status == 0, errors
        opened(browser, tmp_path)

    return show


def chart(browser, title):
    script = """return [...document.querySelectorAll('figure')]
        .find(each => each.firstElementChild.textContent.includes(arguments[0]))
        .querySelector('.chart')"""
    return browser.execute_script(script, title)


def data(browser, title):
    return browser.execute_script("return arguments[0].data", chart(browser, title))


def retimed(*launch_ms):
    def change(result):
        first = result["launches"][0]
        result["launches"] = [
            first | {"step_ms": [ms], "round": str(n), "started_at": first["started_at"] + n}
            for n, ms in enumerate(launch_ms)
        ]
        mean = sum(launch_ms) / len(launch_ms)
        result["step_ms"] |= {"mean": mean, "ci95": [0.8 * mean, 1.2 * mean]}
        result["config"]["train"]["global_batch_size"] = 8

    return change


def test_a_click_shows_that_job_and_no_other_however_often(stored, command, browser):
    command("report", stored)
    opened(browser, stored)
    commands = {result.name: result.command for result in expbench.load(stored)}
    for name in ("3", "5", "5", "0"):
        browser.find_element("link text", name).click()
        wait_until(
            lambda name=name: browser.execute_script(AT_THE_TOP) == f"job-{name}", seconds=10
        )
        assert texts(browser, "details[open] summary b") == [f"job {name}"]
        assert texts(browser, "details[open] pre")[0] == commands[name]
        browser.find_element("css selector", "details[open] summary").click()
    assert texts(browser, "h1") == ["tied full, by parallelism, world_size"]


def test_a_clear_lead_over_overlapping_bars_is_explained_and_drawn(stored, command, browser):
    drift = [10, 14, 8, 12, 9, 13, 11, 15, 10, 12]
    for name in "2345":
        shutil.rmtree(stored / name)
    edit_result(stored / "0", retimed(*drift))
    edit_result(stored / "1", retimed(*(1.1 * ms + 0.01 * n for n, ms in enumerate(drift))))
    command("report", stored)
    opened(browser, stored)
    assert re.search("clearly ahead.*own intervals overlap", texts(browser, ".answer")[0], re.S)
    (extra,) = data(browser, "Extra time over job 0")
    assert 9 < extra["x"][0] - extra["error_x"]["arrayminus"][0] < extra["x"][0] < 11
    assert len(data(browser, "the first 8 of 10")) == 8


def test_a_thousand_jobs_make_a_small_page_in_which_any_job_opens(stored, command, browser):
    content = json.loads((stored / "1/result.json").read_text())
    for number in range(6, 1000):
        own = {"overrides": content["overrides"] | {"train.seed": str(number)}}
        own["command"] = f"expbench train.seed={number}"
        if number % 100 == 0:
            status = "oom" if number % 200 else "failed"
            own |= {"status": status, "error": {"rank": 1, "message": f"Boom {number}"}}
        (stored / str(number)).mkdir()
        (stored / f"{number}/result.json").write_text(json.dumps(content | own))
    output = command("report", stored).stdout
    assert (stored / "report.html").stat().st_size < 8e6 and len(output.splitlines()) < 100
    opened(browser, stored)
    assert len(texts(browser, "#jobs tbody tr")) == 1000
    hidden = (
        "return [...document.querySelectorAll('.scroll')].map(x => x.scrollHeight - x.clientHeight)"
    )
    assert set(browser.execute_script(hidden)) == {0}
    for name, words in (("900", "Boom 900"), ("800", "Boom 800"), ("999", "=999"), ("90", "=90")):
        browser.execute_script(f"document.querySelector('a[href=\"#job-{name}\"]').click()")
        wait_until(lambda x=words: x in "".join(texts(browser, "details[open] pre")), seconds=20)
    wait_until(lambda: texts(browser, "details[open] .js-plotly-plot"), seconds=20)
    assert browser.get_log("browser") == []


def test_chart_text_follows_the_systems_theme(stored, command, browser):
    def colours(scheme):
        feature = {"name": "prefers-color-scheme", "value": scheme}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})
        script = """return [getComputedStyle(document.body).color,
            getComputedStyle(document.querySelector('.xtitle')).fill]"""
        wait_until(lambda: len(set(browser.execute_script(script))) == 1, seconds=10)
        return browser.execute_script(script)[0]

    command("report", stored)
    opened(browser, stored)
    assert colours("dark") != colours("light")


def crowded(steps):
    """Two kernels whose names differ only at their end, and twelve matmuls of nearly one shape."""
    prefix = "void at::native::vectorized_elementwise_kernel<4, " + "at::native::Wrapper<" * 5

    def step(gpu):
        for functor, us in (("AddFunctor", 3000), ("MulFunctor", 2000)):
            gpu.op("aten::mul", f"{prefix}{functor}>>>>>>(int, std::array<char*, 2ul>)", us)
        for rows_ in range(4096, 4108):
            shapes = {"Input Dims": [[8 * rows_, 512], [512, 512]]}
            gpu.op("aten::mm", GEMM, 100, **shapes, **{"Input type": ["c10::BFloat16"] * 2})
        gpu.wait("cudaDeviceSynchronize")

    return Gpu().run(step, steps)


@pytest.mark.parametrize("steps", [2, 5])
def test_every_table_of_a_trace_is_for_one_step(page, browser, tmp_path, steps):
    page("analyze", crowded(steps).save(tmp_path / "a.json"))
    add, multiply, matmul = rows(browser, ".top_operators")
    assert [row[-2:] for row in (add, multiply, matmul)] == [
        ["1", "3.00"],
        ["1", "2.00"],
        ["12", "1.20"],
    ]
    assert "AddFunctor" in add[0] and "MulFunctor" in multiply[0]
    assert {tuple(row[3:5]) for row in rows(browser, ".roofline")} == {("1", "0.100")}
    assert rows(browser, ".breakdown")[0][1:4:2] == ["mean", "6.20"]


def test_the_terminal_tells_long_kernel_names_apart(command, tmp_path, piped):
    output = command("analyze", crowded(2).save(tmp_path / "a.json")).stdout
    assert (
        max(map(len, output.splitlines())) <= 100
        and "AddFunctor" in output
        and "MulFunctor" in output
    )


def test_roofline_labels_do_not_overprint_and_a_tooltip_gives_a_length(page, browser, tmp_path):
    page("analyze", crowded(3).save(tmp_path / "a.json"))
    boxes = browser.execute_script(
        """return [...document.querySelectorAll('.textpoint text')]
        .filter(x => getComputedStyle(x).visibility == 'visible')
        .map(x => x.getBoundingClientRect())"""
    )
    assert 0 < len(boxes) < 12
    for a, b in combinations(boxes, 2):
        assert any(
            x[far] <= y[near]
            for x, y in ((a, b), (b, a))
            for far, near in (("right", "left"), ("bottom", "top"))
        )

    timeline = chart(browser, "Timeline")
    curve = [each["name"] for each in data(browser, "Timeline")].index("matmuls")
    hover = "Plotly.Fx.hover(arguments[0], [{curveNumber: arguments[1], pointNumber: 0}])"
    browser.execute_script(hover, timeline, curve)
    length, start = map(
        float,
        re.search(r"([\d.]+) ms long, from ([\d.]+)", texts(browser, ".hovertext")[0]).groups(),
    )
    assert start == pytest.approx(5, abs=0.1) and length <= 1.25


def test_a_comparison_names_its_sides_and_colours_its_directions(page, browser, tmp_path):
    def trace(name, mm_us, mul_us):
        def step(gpu):
            gpu.op("aten::mm", GEMM, mm_us)
            gpu.op("aten::mul", "mul", mul_us)

        return Gpu().run(step).save(tmp_path / name / "traces/rank0.json").parent

    page("compare", trace("before", 1000, 1000), trace("after", 2000, 500))
    assert texts(browser, "h1") == ["before/traces (A) and after/traces (B)"]
    assert texts(browser, ".operators th")[0] == "operator (self time)"
    assert (texts(browser, ".operators .slower"), texts(browser, ".operators .faster")) == (
        ["+1.00"],
        ["-0.500"],
    )
    fills = "return [...arguments[0].querySelectorAll('.point path')].map(x => x.style.fill)"
    assert len(set(browser.execute_script(fills, chart(browser, "operators whose")))) == 2


def predicted(ranks, tokens_per_s, fits=True):
    times = {"step_ms": 100.0, "step_ms_range": (80.0, 125.0)}
    return Prediction(
        **{"overrides": {"world_size": str(ranks)}, "status": "ok", "hardware": "h100", **times},
        **{"model": "llama", "world_size": ranks, "tokens_per_s": tokens_per_s, "fits": fits},
        peak_bytes=2**40 // ranks,
        breakdown_ms=dict.fromkeys(BREAKDOWN, 1.0),
    )


def test_a_prediction_names_the_fewest_gpu_hours_that_fit_and_sorts(browser, tmp_path):
    jobs = [predicted(8, 9000, fits=False), predicted(2048, 1_024_000), predicted(64, 64_000)]
    jobs.append(
        Prediction(overrides={"world_size": "3"}, status="skipped", error="No.", hardware="h100")
    )
    write_page(tmp_path / "report.html", prediction_document(jobs, []))
    opened(browser, tmp_path)
    fastest, frugal, *_ = texts(browser, ".answer p")
    assert "job 1 (world_size=2048)" in fastest
    assert "Fewest GPU hours: job 2 (world_size=64). It needs 50% fewer" in frugal
    column = texts(browser, "#predictions th").index("peak memory") + 1
    browser.find_element("css selector", f"#predictions th:nth-child({column}) button").click()
    assert texts(browser, f"#predictions td:nth-child({column})") == [
        "512 MiB",
        "16.0 GiB",
        "128 GiB",
        "",
    ]


def test_a_searchs_headline_star_and_table_agree_and_account_for_all(command, browser, tmp_path):
    folder = shutil.copytree(STORED / "tune", tmp_path / "tune")
    space, state = (tuning := Tuning.read(folder)).space, tuning.state
    for count in (2, 4, 16):
        own = {"train.microbatches": str(count)}
        space.candidates.append(type(space.candidates[0])(own, "expbench", settings=own))
    state.excluded[4] = "predicted_too_large"
    space.write(folder), state.write(folder)
    command("report", folder)
    opened(browser, folder)

    answer = texts(browser, ".answer")[0]
    job, gain = re.search(r"Best: job (\d+).*It is ([\d.]+)x", answer, re.S).groups()
    best, start = rows(browser, ".set-ups")
    assert (best[0], best[3], start[0], start[3]) == (job, f"{gain}x", state.start, "1.00x")
    points = {each["name"]: each["y"] for each in data(browser, "Speed against memory")}
    assert points == {"starting set-up": [1], "best": [pytest.approx(float(gain), abs=0.005)]}
    assert re.search(r"2 of 5 set-ups.*being timed: 1.*more promising: 2", answer, re.S)
    assert texts(browser, "#not-tried pre") == ["train.microbatches=2\ntrain.microbatches=4"]
    assert (
        "would clearly not fit, by prediction (train.microbatches=16)" in texts(browser, "main")[0]
    )
