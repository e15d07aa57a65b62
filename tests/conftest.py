import gc
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import namedtuple
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

import expbench
from expbench.cli import main
from expbench.config.commands import split_command
from expbench.config.hydra.compose import own_hydra_state
from expbench.system.startup import collect_rarely
from support.bare_python import make_bare_python
from support.cluster import Login
from support.jobs import quick
from support.paths import EXPBENCH, STORED, SUPPORT
from support.sandbox import Sandbox, wait_until
from support.warm import WarmCluster

os.environ["HF_HUB_OFFLINE"] = "1"  # no test may reach beyond loopback
# Inductor otherwise compiles a probe for each instruction set, in every cold cache.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(SUPPORT / "site"), os.getenv("PYTHONPATH")])
)
collect_rarely()
if "PYTEST_XDIST_WORKER" in os.environ:  # idle threads would spin on cores that other tests need
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Hypothesis also draws the literals of all imported modules, which differ from worker to worker.
providers._get_local_constants = providers.Constants

Printed = namedtuple("Printed", "returncode stdout stderr")


def pytest_collection_modifyitems(items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu:
        import torch

        if torch.cuda.device_count() + torch.xpu.device_count() == 0:
            for item in needing_gpu:
                item.add_marker(pytest.mark.skip(reason="no GPU"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would scan all that torch and transformers have made


def pytest_runtest_setup(item):
    """What a machine lacks is a skip, unless EXPBENCH_TESTS_REQUIRE lists it, as CI does."""
    for marker in item.iter_markers("needs"):
        what, is_present = marker.args
        if not is_present():
            is_required = what in os.environ.get("EXPBENCH_TESTS_REQUIRE", "").split(",")
            (pytest.fail if is_required else pytest.skip)(f"needs {what}")


@pytest.fixture(autouse=True)
def _wide_terminal(monkeypatch):
    """So that a test finds a sentence on one line. Those of the layout use `piped`."""
    monkeypatch.setenv("COLUMNS", "2000")


@pytest.fixture
def piped(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")


@pytest.fixture(scope="session")
def _warm_cluster():
    cluster = WarmCluster()
    yield cluster
    cluster.shut_down()


@pytest.fixture(scope="session")
def bench(_warm_cluster, tmp_path_factory):
    """Runs real ranks from one runner, which saves every test the import of torch."""
    root, numbers = tmp_path_factory.mktemp("runs"), itertools.count()

    def run(*overrides, **options):
        run.directory = root / str(next(numbers))
        folders = [f"hydra.{kind}.dir='{run.directory}'" for kind in ("run", "sweep")]
        with pytest.MonkeyPatch.context() as patch:
            _warm_cluster.stand_in(patch)
            own, script = split_command(overrides)
            ending = ["--", *map(str, script)] if script else []
            return expbench.run([*folders, *quick(*own), *ending], **options)

    return run


@pytest.fixture
def command(_warm_cluster, tmp_path, monkeypatch, capfd):
    """A subcommand in this process, from warm runners. Returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    _warm_cluster.stand_in(monkeypatch)
    monkeypatch.setattr("expbench.cli.interrupt_on_signals", lambda: None)

    def run(*arguments):
        capfd.readouterr()
        with own_hydra_state():
            return Printed(main(list(map(str, arguments))), *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def job_of(bench):
    """Runs one job that has to succeed."""

    def run(*overrides, **options):
        (result,) = bench(*overrides, **options)
        assert result.status == "ok", result.error
        return result

    return run


@pytest.fixture
def cli(tmp_path):
    """The installed command, in an empty folder."""

    def run(*arguments, env=None):
        return subprocess.run(
            [EXPBENCH, *arguments],
            cwd=tmp_path,
            env=os.environ | (env or {}),
            capture_output=True,
            text=True,
            timeout=600,
        )

    return run


@pytest.fixture(scope="session")
def sandbox():
    with Sandbox() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def _slurm(sandbox):
    sandbox.start_slurm()


@pytest.fixture
def login(sandbox):
    """Its files cannot be seen over ssh, and it must leave no process on any host."""
    with closing(Login(sandbox, Path(tempfile.mkdtemp(dir=sandbox.private)))) as user:
        yield user
    wait_until(lambda: not sandbox.strays(), seconds=20)
    assert not list(sandbox.private.rglob("pwned"))


@pytest.fixture
def slurm(_slurm, login):
    yield login
    login.sandbox.empty_the_queue()


@pytest.fixture(scope="session")
def browser():
    from support.browser import start_chromium  # not every environment has selenium

    with start_chromium() as driver:
        yield driver


@pytest.fixture
def stored(tmp_path):
    """A copy of a real sweep, as the first release wrote it."""
    return shutil.copytree(STORED / "version1", tmp_path / "sweep")


@pytest.fixture
def without_torch(tmp_path_factory):
    """Variables under which importing torch, in any process, is an error."""
    folder = tmp_path_factory.mktemp("no_torch")
    (folder / "torch.py").write_text("raise SystemExit('torch was imported')")
    return {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    return make_bare_python(tmp_path_factory.mktemp("bare"))


@pytest.fixture
def resolved():
    """Composes a job and resolves it for imagined hardware, without running it."""
    from expbench.config.hydra.compose import Composer
    from expbench.config.resolve import resolve
    from expbench.sweep.tasks import check_job
    from expbench.system.machine import Hardware

    def compose(*overrides, hardware=None, config_dir=None):
        composer = Composer(config_dir=config_dir)
        job = composer.job(composer.master(overrides), overrides, None).job
        job, warnings = resolve(job, hardware or Hardware(cores=8, cpus=16))
        compose.warnings = [warning.message for warning in warnings + check_job(job)]
        return job

    return compose


@pytest.fixture(scope="module")
def forked():
    command, pipe = [sys.executable, SUPPORT / "forked_ranks.py"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as server:

        def run(script, ranks, has_expbench=False):
            print(json.dumps([str(script), ranks, has_expbench]), file=server.stdin, flush=True)
            statuses = json.loads(server.stdout.readline())
            output = Path(f"{script}.0.log").read_text()
            assert statuses == [0] * ranks, output
            return output

        yield run


@pytest.fixture
def export(command, tmp_path):
    def run(folder, name="train_fast.py"):
        status, output, errors = command("export", folder, "--output", name)
        assert status == 0, errors
        return tmp_path / name, output

    return run
