import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import expbench
from expbench.clusters import CLUSTERS
from expbench.clusters.local import LocalCluster

os.environ["HF_HUB_OFFLINE"] = "1"  # no test may reach beyond loopback
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

FACTORIES = Path(__file__).parent / "factories"
EXPBENCH = str(Path(sys.executable).with_name("expbench"))
QUICK = {
    "device": "cpu",
    "repeats": 1,
    "profiler": "none",
    "train.steps": 3,
    "train.warmup": 2,
}


def quick(*overrides):
    """The overrides, after those of a short CPU run that they do not replace."""
    given = {override.partition("=")[0] for override in overrides}
    return [*(f"{key}={value}" for key, value in QUICK.items() if key not in given), *overrides]


def custom(*functions, file="plain"):
    references = ",".join(f"'{FACTORIES / file}.py:{function}'" for function in functions)
    return "model=custom", f"model.factory={references}"


def warnings_with(result, words):
    return [warning for warning in result.warnings if words in warning]


def pytest_collection_modifyitems(items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu:
        import torch

        if torch.cuda.device_count() + torch.xpu.device_count() == 0:
            for item in needing_gpu:
                item.add_marker(pytest.mark.skip(reason="no GPU"))


def pytest_runtest_setup(item):
    """What a machine lacks is a skip, unless EXPBENCH_TESTS_REQUIRE lists it, as CI does."""
    for marker in item.iter_markers("needs"):
        what, is_present = marker.args
        if not is_present():
            is_required = what in os.environ.get("EXPBENCH_TESTS_REQUIRE", "").split(",")
            (pytest.fail if is_required else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def _warm_cluster():
    class KeptOpen(LocalCluster):
        def close(self):
            pass

    cluster = KeptOpen()
    yield cluster
    LocalCluster.close(cluster)


@pytest.fixture(scope="session")
def bench(_warm_cluster, tmp_path_factory):
    """Runs real ranks from one runner, which saves every test the import of torch."""
    root, numbers = tmp_path_factory.mktemp("runs"), itertools.count()

    def run(*overrides, **options):
        run.directory = root / str(next(numbers))
        folders = [f"hydra.{kind}.dir='{run.directory}'" for kind in ("run", "sweep")]
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(CLUSTERS, "local", lambda say: _warm_cluster)
            return expbench.run([*quick(*overrides), *folders], **options)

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


@pytest.fixture
def without_torch(tmp_path_factory):
    """Variables under which importing torch, in any process, is an error."""
    folder = tmp_path_factory.mktemp("no_torch")
    (folder / "torch.py").write_text("raise SystemExit('torch was imported')")
    return {"PYTHONPATH": str(folder)}


@pytest.fixture
def resolved():
    """Composes a job and resolves it for imagined hardware, without running it."""
    from expbench.config.compose import Composer
    from expbench.config.machine import Hardware
    from expbench.config.resolve import resolve

    def compose(*overrides, hardware=None, config_dir=None):
        composer = Composer(config_dir=config_dir)
        job = composer.job(composer.master(overrides), overrides, None).job
        job, compose.warnings = resolve(job, hardware or Hardware(cores=8, cpus=16))
        return job

    return compose
