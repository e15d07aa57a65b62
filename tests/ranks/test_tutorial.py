"""Every command of docs/tutorial.md, on a smaller model and with fewer launches."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from expbench.config.commands import split_command
from support.paths import ROOT

STEP = re.compile(r"^\$ (.*)\n((?:(?!\$ |```).*\n)*)", re.MULTILINE)
SHORT = "device=cpu train.steps=4 train.warmup=2"
# What makes each subcommand quick.
SMALLER = {
    "hydra.run.dir=first": f"{SHORT} repeats=1",
    "tune": f"{SHORT} repeats=1 compiler=eager cluster.keep_memory=false",
    "ab": "device=cpu train.duration_s=0.3",
}
# What the text goes on to say of each output.
CLAIMS = {
    "expbench hydra.run.dir=first": ["try parallelism.checkpointing=off"],
    "expbench analyze first": ["Expected saving:", "blocks.* (Block)"],
    "expbench tune": ["parallelism.checkpointing=off", "Against the untouched script: passed"],
    "expbench export": ["at train.py:66, turn off activation checkpointing"],
    "python speedups.py": ["step 100: loss"],
    "expbench ab": ["B is slower", "The gate has tripped"],
    "expbench predict": ["It does NOT fit on h100", "1. parallelism=fsdp", "GPU hours"],
    "expbench analyze long": ["Goodput:", "100 steps on 1 rank"],
    "expbench list": [" long ", " tuned ", " first ", "--fail-slower"],
}


def test_the_tutorial_works(command, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "Test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.com")
    script = (ROOT / "examples/train.py").read_text()
    Path("train.py").write_text(script.replace("default=256", "default=128"))
    steps, status, checked = STEP.findall((ROOT / "docs/tutorial.md").read_text()), 0, set()
    for line, shown in steps:
        if line == "echo $?":
            assert status == int(shown)
            status = 0
            continue
        assert status == 0
        line = line.replace("--steps 600", "--steps 100")
        program, *words = shlex.split(line)
        if program == "expbench" and words[0] != "watch":  # which would replace this process
            own, script = split_command(words)
            # The tests share runners, which may have started before PATH was set.
            ending = ["--", sys.executable, *script[1:]] if script else []
            status, output, errors = command(*own, *SMALLER.get(own[0], "").split(), *ending)
        else:
            done = subprocess.run(["bash", "-c", line], capture_output=True, text=True)
            status, output, errors = done.returncode, done.stdout, done.stderr
        for start in filter(line.startswith, CLAIMS):
            checked.add(start)
            assert all(words in output for words in CLAIMS[start]), output + errors
        assert Path("checkpoint.pt").exists() == Path("long").exists()
    assert status == 0 and checked == set(CLAIMS)
