"""Running queries that need torch in a short-lived subprocess: see train.probe."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

from expbench.config.errors import ConfigError
from expbench.config.schema import Job

RUNNER = "expbench.launch.runner"


def python_module(python: str | None, module: str) -> list[str]:
    # -P keeps the working directory off sys.path, where a random.py would shadow the real one.
    return [python or sys.executable, "-P", "-u", "-m", module]


def _probe_command(python: str | None, module: str) -> list[str]:
    return [*python_module(python, "expbench.system.startup"), module]


def ask_torch(job: Job, question: str, *arguments: str) -> Any:
    """For a question whose answer cannot change, so that it is asked only once."""
    return _cached_probe(tuple(sorted(job.env.items())), question, arguments, _python(job))


def _python(job: Job) -> str | None:
    return job.cluster.python if job.cluster.name == "local" else None


class OpenProbe:
    """One subprocess for many questions about a job's model. It starts importing torch at once."""

    def __init__(self, job: Job, module: str, deadline: float) -> None:
        self._process = subprocess.Popen(
            _probe_command(_python(job), module),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | job.env,
            start_new_session=True,
        )
        left_s = min(deadline - time.monotonic(), threading.TIMEOUT_MAX)
        self._timer = threading.Timer(left_s, self._process.kill)
        self._timer.start()
        self.ask = cache(self._ask)

    def close(self) -> None:
        self._timer.cancel()
        self._process.kill()
        self._process.communicate()

    def _ask(self, question: str, *arguments: str) -> Any:
        """None if it has no answer: torch is missing, the model fails, or the time is up."""
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        with suppress(OSError, ValueError):
            requests.write(json.dumps([question, *arguments]).encode() + b"\n")
            requests.flush()
            return json.loads(answers.readline())
        return None


def run_probe(
    variables: Iterable[tuple[str, str]],
    question: str,
    arguments: Sequence[str],
    python: str | None = None,
    module: str = "expbench.train.probe",
) -> Any:
    done = subprocess.run(
        [*_probe_command(python, module), question],
        input=json.dumps(arguments).encode(),
        capture_output=True,
        env=os.environ | dict(variables),
    )
    if done.returncode:
        raise ConfigError(f"torch could not be asked about {question}: {last_line(done.stderr)}")
    return json.loads(last_line(done.stdout))


_cached_probe = cache(run_probe)


@cache
def check_python(python: str) -> None:
    """Raises ConfigError unless this Python has torch and our version of expbench."""
    ours = metadata.version("expbench")
    script = "from importlib.metadata import version as v; print(v('expbench')); v('torch')"
    try:
        done = subprocess.run([python, "-P", "-c", script], input=b"", capture_output=True)
    except OSError as error:
        raise ConfigError(f"cluster.python={python} cannot run: {error.strerror}.") from None
    if done.returncode or last_line(done.stdout) != ours:
        found = last_line(done.stderr if done.returncode else done.stdout)
        raise ConfigError(
            f"cluster.python={python} needs Python 3.11 or later with torch and expbench {ours}: "
            f"install them in that environment. It said: {found or 'nothing'}"
        )


def last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2]
