"""Every rank on this machine."""

import os
import select
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from expbench.clusters.probe import PYTHON_MODULE, ask_torch, last_line
from expbench.config.machine import physical_cores, usable_cpus
from expbench.config.resolve import Hardware
from expbench.config.schema import Job
from expbench.results.samples import Failure, LaunchRequest
from expbench.results.schema import Error

# One of these exists wherever Linux has a GPU driver: NVIDIA, AMD, Intel, WSL.
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/nvhost-gpu", "/dev/kfd", "/dev/dri", "/dev/dxg")
_MAX_RUNNERS = 4  # each holds torch in memory
_TICK_S = 0.5  # seldom, since waking takes a core from the ranks
_STOP_TIMEOUT_S = 10

Variables = tuple[tuple[str, str], ...]


class LocalCluster:
    def __init__(self) -> None:
        self._scratch: Path | None = None
        self._runners: dict[Variables, _Runner] = {}

    def hardware(self, job: Job) -> Hardware:
        accelerator, count = None, 0
        if job.device != "cpu" and any(Path(file).exists() for file in _DRIVER_FILES):
            accelerator, count = ask_torch(job.env, "accelerators")
        threads = (os.environ | job.env).get("OMP_NUM_THREADS", "")
        requested = int(threads) if threads.isdecimal() else None
        return Hardware(physical_cores(), usable_cpus(), accelerator, count, requested)

    def launch(self, job: Job, request: LaunchRequest, tick: Callable[[], None]) -> Failure | None:
        return self._runner(_variables(job)).launch(request, tick)

    def close(self) -> None:
        while self._runners:
            self._runners.popitem()[1].stop()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch = None

    def _runner(self, variables: Variables) -> "_Runner":
        """One for each environment, because libraries read variables as they are imported."""
        if variables in self._runners and not self._runners[variables].is_alive():
            self._runners.pop(variables).stop()
        if variables not in self._runners:
            if len(self._runners) == _MAX_RUNNERS:
                self._runners.popitem()[1].stop()  # jobs come in rounds: the newest is needed last
            self._scratch = self._scratch or Path(tempfile.mkdtemp(prefix="expbench-"))
            self._runners[variables] = _Runner(variables, self._scratch)
        return self._runners[variables]


class _Runner:
    """The driver's end of engine.runner."""

    def __init__(self, variables: Variables, scratch: Path) -> None:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        interfaces = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed in stop)
        self._process = subprocess.Popen(
            [*PYTHON_MODULE, "expbench.engine.runner", scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=os.environ | interfaces | dict(variables),
            start_new_session=True,  # Ctrl-C goes to the driver, which ends things in order
        )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def launch(self, request: LaunchRequest, tick: Callable[[], None]) -> Failure | None:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None and replies is not None
        with suppress(BrokenPipeError):
            requests.write(msgspec.json.encode(request) + b"\n")
            requests.flush()
        while not select.select([replies], [], [], _TICK_S)[0]:
            if not self.is_alive():
                return self._death()
            tick()
        reply = replies.readline()
        return msgspec.json.decode(reply, type=Failure | None) if reply else self._death()

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        for stream in (self._process.stdin, self._process.stdout, self._output):
            with suppress(BrokenPipeError):
                assert stream is not None
                stream.close()

    def _death(self) -> Failure:
        status = self._process.wait()
        self._output.seek(0)
        message = f"The node runner ended with status {status}. {last_line(self._output.read())}"
        return Failure("failed", Error(None, message.strip()), time.time())


def _variables(job: Job) -> Variables:
    return tuple(sorted(job.env.items()))
