"""The commands in the docs, at tiny size."""

import ast
import json
import re
import shlex
import sys
from pathlib import Path

import pytest

import expbench
from expbench.config.commands import split_command
from expbench.config.hydra.compose import Composer
from expbench.watch.starting.overrides import parse_overrides
from support.paths import PAGES
from support.projects import git
from support.script_jobs import torchrun

# Other tests run these against real clusters, libraries and folders. Here they need only compose.
NEEDS_MORE = re.compile(
    r"cluster=(slurm|ssh|ec2)|model=(hf|timm|torchbench)\b|anchor=|-- (accelerate|trl)"
)
SHORT = "device=cpu", "train.steps=2", "train.warmup=1"
SMALL_SEARCH = "parallelism=ddp compiler=eager train.microbatches=1,2 repeats=1 margin_pct=50"
OWN_FILES = re.compile(r"```\w+\n# (\S+\.(?:py|yaml))\n(.*?)```", re.DOTALL)
TRANSCRIPT = re.compile(r"```console\n.*?```", re.DOTALL)  # test_tutorial.py runs their commands


def commands(page):
    text = TRANSCRIPT.sub("", page.read_text()).replace("\\\n", " ")
    return [
        line.replace("inductor", "aot_eager")
        for line in re.findall(r"(?m)^    expbench\b(.*)", text)
    ]


def write_own_files():
    for name, content in (file for each in PAGES for file in OWN_FILES.findall(each.read_text())):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def with_our_python(word):
    return re.sub(r"\w+/bin/python", sys.executable, word)


def write_project():
    """The docs' own files, in a repository with three commits, on a branch off main."""
    write_own_files()
    git("init", "--quiet", "--initial-branch=main")
    git("add", "--all")
    for _ in range(3):
        git("commit", "--quiet", "--allow-empty", "--message", "A commit")
    git("switch", "--quiet", "--create", "change")


@pytest.mark.quiet
def test_the_readmes_gate_trips_on_a_slower_model_and_not_on_a_faster_one(command):
    write_project()
    (gate,) = (shlex.split(line) for line in commands(PAGES[0]) if "--fail-slower" in line)
    short = ["device=cpu", "train.steps=4"]
    model = Path("my_model.py")
    for width, status, verdict in ((2048, 1, "slower"), (256, 0, "faster")):
        git("branch", "--force", "main")
        model.write_text(re.sub(r"width=\d+", f"width={width}", model.read_text()))
        git("commit", "--quiet", "--all", "--message", "Change the width")
        outcome, output, _ = command(*gate, *short)
        assert outcome == status and f" {verdict} " in output


def tiny(words):
    """Overrides that shrink the model of a command."""
    line = " ".join(words)
    if "script.path" in line or "--" in words:
        return []
    if re.search("seq_len|factory|experiment=|task=|--config", line):
        return ["model.size=tiny"]
    return ["model.size=tiny", "train.seq_len=8"]


def ending(script):
    """A command of the docs, in our Python and on a free port."""
    programs = {"python": [sys.executable], "torchrun": torchrun(sys.executable)}
    return ["--", *programs[script[0]], *script[1:]] if script else []


def run_subcommand(words, command):
    expected = 3 if "--fail-slower" in words else 0  # one launch settles nothing
    if words[0] == "ab":
        own, script = split_command(words)
        own = [with_our_python(each) for each in own if "budget_s" not in each]
        words = [*own, "repeats=1", *tiny(words), *SHORT, *ending(script)]
    elif words[0] == "predict":
        own, script = split_command(words)
        words = [*own, *ending(script)]
    status, _, errors = command(*words)
    assert status == expected, errors


def from_its_file(words):
    """`-- python FILE` as a script.path, which starts sooner and has torchrun's variables."""
    own, script = split_command(words)
    return [*own, f"script.path={script[1]}"] if script[:1] == ["python"] else words


def run_search(words, command):
    status, output, errors = command(*words, *SHORT, *SMALL_SEARCH.split(), "--json")
    assert status == 0, errors
    assert expbench.load(json.loads(output)["best"]["folder"])[0].verification.passed


def run_on_a_finished_job(words, command, job_of):
    (folder,) = (each for each in words if each.startswith("outputs/FOLDER"))
    job = ["model.factory=my_model.py:build"]
    if "speedups.py" in words:
        job = ["script.path=train.py", "train.fused_optimizer=true"]
    job_of(*job, f"hydra.run.dir={folder}")
    status, _, errors = command(*words)
    assert status == 0, errors
    if words[0] == "export":
        assert ast.parse(Path(words[words.index("--output") + 1]).read_text()).body


def run_jobs(line, bench):
    words = from_its_file(shlex.split(line)) if "compiler=" in line else shlex.split(line)
    own, script = split_command(words)
    settings = [word for word in own if "=" in word]
    folder = words[words.index("--config-dir") + 1] if "--config-dir" in words else None
    if "aot_eager" in line and " -- " not in line:  # tracing is slow: one world size, and one block
        settings = [each for each in settings if each != "world_size=1,2"]
        settings.append("compiler.scope=blocks")
    if "repeats=auto" in line:
        settings = [*(each for each in settings if "budget_s" not in each), "budget_s=0.1"]
    if re.search(r"hydra\.\w+\.dir", line):  # a later command may read its traces
        settings.append("profiler=trace")
    results = bench(*settings, *tiny(words), *ending(script), config_dir=folder)
    ran = [each for each in results if not (each.error and "Same as" in each.error.message)]
    assert {result.status for result in ran} == {"ok"}, line


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page)], ids=lambda page: page.name
)
def test_the_commands_work(page, bench, job_of, command):
    write_project()
    for line in commands(page):
        words = shlex.split(line)
        is_search = words[:1] == ["tune"]  # test_tutorial.py runs that of a command
        if words[:1] == ["watch"]:  # it would replace this process; test_watch*.py run it
            parse_overrides([x for x in split_command(words)[0] if re.match(r"[\w.]+=", x)])
        elif NEEDS_MORE.search(line) or (is_search and (page.name != "README.md" or "--" in words)):
            own, script = split_command(words)
            settings, composer = [word for word in own if "=" in word], Composer(command=script)
            settings = list({each.partition("=")[0]: each for each in settings}.values())
            assert (settings or script) and composer.expand(composer.master(settings))
        elif is_search:
            run_search(words, command)
        elif "outputs/FOLDER" in line:
            run_on_a_finished_job(words, command, job_of)
        elif words and words[0].isalpha():
            run_subcommand(words, command)
        else:
            run_jobs(line, bench)
