"""Asking what only torch knows, of a process that then ends: see engine.probe."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

from expbench.config.errors import ConfigError

# -P keeps the working folder off the path, where a user's random.py would replace the real one.
PYTHON_MODULE = (sys.executable, "-P", "-u", "-m")
RUNNER = (*PYTHON_MODULE, "expbench.engine.runner")


def ask_torch(env: Mapping[str, str], question: str, *arguments: str) -> Any:
    return _ask(tuple(sorted(env.items())), question, arguments)


@cache
def _ask(variables: tuple[tuple[str, str], ...], question: str, arguments: tuple[str, ...]) -> Any:
    done = subprocess.run(
        [*PYTHON_MODULE, "expbench.engine.probe", question],
        input=json.dumps(arguments).encode(),
        capture_output=True,
        env=os.environ | dict(variables),
    )
    if done.returncode:
        raise ConfigError(f"torch could not be asked about {question}: {last_line(done.stderr)}")
    return json.loads(last_line(done.stdout))


def last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2]
