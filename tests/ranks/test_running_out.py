"""Real jobs that run out of memory under a real limit."""

import json
import re

from support.jobs import custom
from support.paths import SCRIPTS
from support.watched_jobs import watch

MIB = 1 << 20
HUNGRY = SCRIPTS / "hungry.py"
LINES = HUNGRY.read_text().splitlines()
NO_SEARCH = "predict.fixes_s=0"


def by_name(memory):
    sites = (site for site in memory["top_sites"] if site["file"] == str(HUNGRY))
    return {LINES[site["line"] - 1].rpartition("# ")[2]: site["bytes"] for site in sites}


def test_a_script_that_fails_in_a_timed_step(bench, command):
    script = f"script.path={HUNGRY}", "script.args='request 4'", "train.warmup=2", "train.steps=9"
    (result,) = bench(*script, "world_size=1", NO_SEARCH)
    failure = result.out_of_memory
    assert (result.status, failure.request_bytes) == ("oom", 1024 * MIB)
    assert failure.held_bytes < 60 * MIB and 350 * MIB < failure.capacity_bytes < 500 * MIB
    found = json.loads(command("analyze", bench.directory, "--json").stdout)
    assert [each["kind"] for each in found["findings"]] == ["out_of_memory"]
    assert found["memory"]["oom_request_bytes"] == 1024 * MIB
    lines = by_name(found["memory"])
    assert lines["hidden"] == lines["gelu"] == 4 * 8 * 128 * 1024 * 4
    assert command("report", bench.directory).returncode in (0, 1)
    assert "category, at the failure" in (bench.directory / "report.html").read_text()


def test_a_factorys_model_under_ddp(bench):
    (result,) = bench(*custom("exhausts_memory", file="faulty"), "world_size=2", NO_SEARCH)
    memory = result.out_of_memory.memory
    assert (result.out_of_memory.rank, memory.oom_request_bytes) == (1, 2**60)
    assert memory.oom_site.file.endswith("faulty.py") and memory.oom_phase == "forward"
    # DDP's buckets are the only gradients, since the step began with zero_grad.
    assert memory.by_category["gradients"] == memory.by_category["parameters"] > 0


def test_a_watched_job_that_catches_the_error_with_no_memory_left(tmp_path, bare_python, command):
    done = watch(tmp_path, bare_python, HUNGRY, "exhaust", 1, "caught")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    found = json.loads(command("analyze", "run", "--json").stdout)
    assert [(x["kind"], x["step"]) for x in found["findings"]] == [("out_of_memory", 1)]
    assert by_name(found["memory"])["exhaust"] > 0.9 * found["memory"]["held_bytes"] > 100 * MIB
    assert found["memory"]["savings"][0]["kind"] == "release"
    advice = r"^  expbench predict hardware=.* exhaust 1 caught$"
    assert re.search(advice, command("analyze", "run").stdout, re.MULTILINE)
