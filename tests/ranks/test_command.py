"""The installed command with real ranks, as a shell sees it."""

import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest

import expbench
from support.jobs import custom, quick
from support.paths import EXPBENCH

pytestmark = pytest.mark.latest


def test_a_sweep_with_a_failure_says_so_at_once_and_ends_in_a_sorted_table(tmp_path):
    settings = quick(*custom("raises", "healthy", file="faulty"), "train.batch_size=1,512")
    settings.append("verbose=true")  # which prints every launch
    done = subprocess.run(
        [EXPBENCH, "-m", *settings],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 1
    assert "Traceback" not in done.stdout and "\x1b" not in done.stdout
    assert done.stdout.index("failed on rank 1: ValueError: planted") < done.stdout.index("[3/4]")
    rows = re.findall(r"^(\d) .* (ok|failed)\b", done.stdout, re.MULTILINE)
    assert rows == [("3", "ok"), ("2", "ok"), ("0", "failed"), ("1", "failed")]


def test_a_terminal_gets_a_progress_bar_and_users_text_stays_text(tmp_path):
    folder = tmp_path / "a b [red] $(touch pwned)"
    folder.mkdir()
    (folder / "random.py").write_text(
        "import torch\n"
        "def build(batch_size, note):\n"
        "    return torch.nn.Linear(2, 2), torch.ones(batch_size, 2)\n"
    )
    settings = quick("model=custom", "model.factory=random.py:build", "model.args.note='[/b]',b")
    ours, theirs = pty.openpty()
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "40"}
    with subprocess.Popen(
        [EXPBENCH, "-m", *settings], cwd=folder, stdout=theirs, env=variables
    ) as p:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    text = shown.decode()
    assert p.returncode == 0
    assert "━" in text and "1/2" in text and "'[/b]'" in text and "…" not in text
    assert not list(tmp_path.rglob("pwned"))


def test_two_commands_at_once_share_neither_folder_nor_port(tmp_path):
    command = [EXPBENCH, *quick(*custom("mlp"))]
    both = [subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [process.wait(300) for process in both] == [0, 0]
    assert [result.status for result in expbench.load(tmp_path / "outputs")] == ["ok", "ok"]


def test_a_job_reruns_from_its_job_yaml(command, bench, job_of, tmp_path):
    first = job_of(*custom("mlp"), "train.seed=5")
    done = command("--config-dir", str(bench.directory), "--config-name", "job")
    assert done.returncode == 0, done.stderr
    (again,) = expbench.load(tmp_path)
    assert again.launches[0].losses == first.launches[0].losses
