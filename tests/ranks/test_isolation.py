"""Measuring a script leaves the user's files as they were."""

import http.server
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest

import expbench
from expbench.script.isolation.mounts import _unescaped
from support import unprivileged
from support.jobs import quick, quoted
from support.paths import EXPBENCH
from support.sandbox import wait_until
from support.script_jobs import script
from support.user_files import START, TRAIN, contents, fill, starts


@pytest.fixture
def home():
    """A user's, with a project, files outside it, a cache and a temporary folder."""
    with (
        tempfile.TemporaryDirectory(prefix="a home, with:marks ") as name,
        tempfile.TemporaryDirectory() as temporary,
        tempfile.NamedTemporaryFile(dir="/dev/shm") as in_memory,
    ):
        folder = Path(name)
        fill(folder / "project")
        (folder / ".cache/my_project").mkdir(parents=True)
        (folder / "scratch/checkpoints").mkdir(parents=True)
        outside = [
            folder / "data",
            folder / "scratch/checkpoints/last",
            folder / ".cache/my_project/weights",
            Path(in_memory.name),
        ]
        for path in outside:
            path.write_text("precious")
        env = {key: x for key, x in os.environ.items() if not key.startswith(("XDG_", "HF_"))}
        env |= {"HOME": name, "TMPDIR": temporary, "USER": "someone"}
        env["HF_HOME"] = str(folder / "scratch")
        yield folder, outside, env
        assert [path.read_text() for path in outside] == ["precious"] * 4


def start(home, forbidden, *overrides):
    """With `forbidden`, as a user without root, whose project belongs to a shared group."""
    folder, outside, env = home
    through = [sys.executable, unprivileged.__file__, forbidden] if forbidden else []
    if forbidden and os.geteuid() == 0:
        for path in (folder, *folder.rglob("*"), Path(env["TMPDIR"]), outside[-1]):
            group = unprivileged.OTHER_GROUP if "out" in path.parts else unprivileged.GROUP
            os.chown(path, unprivileged.USER, group)
    named = f"+script.flags.outside=[{','.join(map(quoted, outside))}]"
    return subprocess.Popen(
        [*through, EXPBENCH, *quick(*TRAIN, named, *overrides)],
        cwd=folder / "project",
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run(home, forbidden, *overrides, expecting=0):
    process = start(home, forbidden, *overrides)
    output, _ = process.communicate(timeout=300)
    assert process.returncode == expecting and "Traceback" not in output, output
    assert not list(Path(home[2]["TMPDIR"]).glob("expbench*"))
    return output


@pytest.mark.parametrize("forbidden", [None, "nothing"], ids=["as_we_are", "without_root"])
def test_every_launch_starts_from_the_users_files_and_only_caches_change(home, forbidden):
    folder, project = home[0], home[0] / "project"
    kept = [
        folder / x
        for x in ("scratch/hub/models--a--b/blob", ".cache/torch/hub/x", "downloads/part")
    ]
    (folder / "scratch/hub").mkdir()
    appended = f"+script.flags.append=[{','.join(map(quoted, kept))}]"
    before = contents(project)
    with socket.socket(socket.AF_UNIX) as service:
        service.bind(address := f"{home[2]['TMPDIR']}/service")
        Path(address).chmod(0o777)
        service.listen()
        settings = appended, "script.writable=../downloads", f"+script.flags.socket={address}"
        run(home, forbidden, "-m", *settings, "cluster.start_method=auto,spawn")
    assert contents(project) == before
    assert starts(project / "outputs") == [START] * 2
    assert [path.read_text() for path in kept] == ["xx"] * 3


def test_an_unknown_librarys_download_is_kept_but_no_checkpoint_beside_a_cache(bench, tmp_path):
    cache = tmp_path / "cache"
    (mine := cache / "huggingface/my_finetune/last.pt").parent.mkdir(parents=True)
    mine.write_text("precious")
    (tmp_path / "project").mkdir()
    (tmp_path / "project/train.py").write_text(
        "import os, pathlib, torch\n"
        "cache = pathlib.Path(os.environ['XDG_CACHE_HOME'])\n"
        "(cache / 'whisper').mkdir(exist_ok=True)\n"
        "print('starts from', os.listdir(cache / 'whisper'))\n"
        "(cache / 'whisper/download').touch()\n"
        "(cache / 'huggingface/my_finetune/last.pt').write_text('lost')\n"
        "model = torch.nn.Linear(4, 4)\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "while True:\n"
        "    model(torch.ones(2, 4)).sum().backward()\n"
        "    optimizer.step()\n"
        "    torch.save(model.state_dict(), cache / 'whisper/checkpoint')\n"
    )
    variables = f"+env.XDG_CACHE_HOME={quoted(cache)}", "+env.HF_HOME=''"
    bench(f"script.path={quoted(tmp_path / 'project/train.py')}", *variables, "repeats=2")
    assert starts(bench.directory) == ["starts from []", "starts from ['download']"]
    assert mine.read_text() == "precious"


def test_they_survive_kill_9_and_the_next_run_clears_the_scratch_layer(home):
    folder, _, env = home
    before, marker = contents(folder / "project"), folder / "spare/pids"
    settings = f"+script.flags.linger={quoted(marker)}", f"script.writable={quoted(marker.parent)}"
    with start(home, None, *settings, "world_size=1") as driver:
        rank, runner = map(int, wait_until(lambda: marker.exists() and marker.read_text()).split())
        for number in (signal.SIGSTOP, signal.SIGKILL):  # or one may clean up after the other
            for pid in (runner, driver.pid):
                os.kill(pid, number)
    wait_until(lambda: not Path(f"/proc/{rank}/cwd").exists())
    assert contents(folder / "project") == before
    (left,) = Path(env["TMPDIR"]).glob("expbench-on-*")
    os.utime(left, (0, 0))
    assert start(home, None, "world_size=1").wait(timeout=300) == 0 and not left.exists()


def test_without_namespaces_writes_are_refused_and_a_script_that_makes_none_runs(home):
    project = home[0] / "project"
    before, cached = contents(project), home[0] / ".cache/torch/hub/weights"
    settings = "-m", "+script.flags.harm=yes,no", f"+script.flags.append={quoted(cached)}"
    output = run(home, "namespaces", *settings, expecting=1)
    assert [each.status for each in expbench.load(project / "outputs")] == ["failed", "ok"]
    assert "allows no user namespace" in output and "name that in script.writable" in output
    assert contents(project) == before and cached.read_text() == "xx"


def test_without_namespaces_a_run_directory_of_the_users_is_protected_too(home):
    project = home[0] / "project"
    (project / "train.py").write_text("open('out/last.pt', 'w')")
    assert "refuses" in run(home, "namespaces", "hydra.run.dir=out", expecting=1)
    assert (project / "out/last.pt").read_text() == "precious"


def test_with_no_isolation_at_all_the_script_is_not_started_unless_that_is_asked_for(home):
    project = home[0] / "project"
    before = contents(project)
    settings = "-m", "script.writable=[],/", "+script.flags.harm=no"
    output = run(home, "namespaces,landlock", *settings, expecting=1)
    assert [each.status for each in expbench.load(project / "outputs")] == ["failed", "ok"]
    assert "The script was not started" in output and "script.writable=/" in output
    assert starts(project / "outputs") == [START] and contents(project) == before


def test_made_up_values_do_not_reach_a_folder_that_is_really_written():
    caches_features = (
        "import numpy, torch; model = torch.nn.Linear(8, 8).cuda().requires_grad_(False);"
        "numpy.save('features.npy', model(torch.ones(4, 8).cuda()).cpu().numpy())"
    )
    through = sys.executable, unprivileged.__file__, "namespaces"
    words = "predict", "hardware=h100", "script.writable=.", "--", sys.executable, "-c"
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as home:
        for each in (folder, home):
            Path(each).chmod(0o777)
        command, env = [*through, EXPBENCH, *words, caches_features], os.environ | {"HOME": home}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert "could save them in script.writable" in " ".join(done.stdout.split()), done
        assert not list(Path(folder).iterdir())


def test_an_old_landlock_is_helped_with_truncation(tmp_path):
    for name in ("ours", "theirs"):
        (tmp_path / name).write_text("precious")
    code = (
        "import os, pathlib; from expbench.script.isolation import landlock;"
        "landlock.refuse_truncating_outside([pathlib.Path('ours').resolve()]);"
        "os.truncate('ours', 1); os.truncate('theirs', 1)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert b"PermissionError" in done.stderr
    assert [(tmp_path / name).read_text() for name in ("ours", "theirs")] == ["p", "precious"]


def test_a_cache_variable_that_names_the_project_does_not_open_it(bench, tmp_path):
    fill(tmp_path)
    before = contents(tmp_path)
    (tmp_path / "in_project.py").write_text(
        f"import os, runpy; os.chdir({str(tmp_path)!r}); runpy.run_path('train.py')"
    )
    variables = (f"+env.{name}={quoted(tmp_path)}" for name in ("HF_HOME", "XDG_CACHE_HOME"))
    (result,) = bench(f"script.path={quoted(tmp_path / 'in_project.py')}", *variables)
    (tmp_path / "in_project.py").unlink()
    assert result.status == "ok" and contents(tmp_path) == before


def test_names_in_the_mount_table_are_unescaped():
    assert _unescaped(rb"/my\040data\134x") == "/my data\\x"


@pytest.mark.needs("libraries", lambda: find_spec("mlflow") and find_spec("wandb"))
def test_launches_reach_neither_wandb_nor_mlflow(job_of):
    requests = []

    class Recorder(http.server.BaseHTTPRequestHandler):
        def parse_request(self):
            requests.append(self.raw_requestline)
            self.close_connection = True

    with http.server.HTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"script.args='http://127.0.0.1:{server.server_port}'"
        quiet = "+env.WANDB_ERROR_REPORTING=false", "+env.MLFLOW_DISABLE_TELEMETRY=true"
        job_of(*script("tracked", ranks=1), address, *quiet, "cluster.startup_timeout_s=90")
        server.shutdown()
    assert requests == []


def test_the_ranks_of_an_external_launcher_share_one_layer(tmp_path):
    fill(tmp_path)
    before = contents(tmp_path)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "--no-python", EXPBENCH, *quick(*TRAIN)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert contents(tmp_path) == before
