"""Replacing this process with the user's command, so that its signals and status are its own."""

import errno
import json
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import NoReturn

from expbench.config.errors import ConfigError
from expbench.script.startup import PACKAGE, observing_variables
from expbench.system.git import current_commit
from expbench.system.secrets import HIDDEN, replace_secrets
from expbench.watch import layout
from expbench.watch.starting.companion import start_companion
from expbench.watch.starting.folder import (
    claim,
    copy_sources,
    default_folder,
    job_name,
    write_launch,
)

_ENTRY = "_expbench.watch.recorder"  # not `expbench`, which the script may import itself
_FOLDER_TIMEOUT_S = 30


def become_watched(command: list[str], folder: Path | None, settings: layout.Settings) -> NoReturn:
    if not shutil.which(command[0]):
        fix = "Put `env` before variables." if "=" in command[0] else "Check its path and mode."
        raise ConfigError(f"{command[0]} is not a program that can be run. {fix}")
    environment = _original_environment()
    if layout.VARIABLE in environment:
        _say(f"this command is already being watched, in {os.getenv('EXPBENCH_OBSERVER_DIR')}")
        _execute(command, environment)
    try:
        environment |= _start_watching(command, folder, settings)
    except ConfigError:
        raise
    except Exception as error:  # a job that has waited in a queue must not be lost to this
        _say(f"the command runs unwatched, because its folder cannot be written: {error}")
    _execute(command, environment)


def _start_watching(
    command: list[str], chosen: Path | None, settings: layout.Settings
) -> dict[str, str]:
    """Returns the variables that load the recorder."""
    manifest, launch = _describe(command, settings)
    given = chosen or default_folder(manifest)
    folder, outcome = given.absolute(), SimpleQueue[tuple[str | None, Path] | Exception]()

    def prepare() -> None:
        try:
            note = f"recording this job in {given}" if claim(folder, manifest, launch) else None
            if os.getenv("SLURM_PROCID", "0") == "0" and any((folder / layout.RANKS).iterdir()):
                note = f"adding to the run in {given}"
            write_launch(folder, launch)
            can_be_on_path = os.pathsep not in str(folder)
            outcome.put((note, copy_sources(folder, launch["id"]) if can_be_on_path else PACKAGE))
        except Exception as error:
            outcome.put(error)

    (thread := Thread(target=prepare, daemon=True)).start()
    try:
        prepared = outcome.get(timeout=_FOLDER_TIMEOUT_S)
    except Empty:
        raise TimeoutError(f"{folder} does not answer") from None
    thread.join()
    if isinstance(prepared, Exception):
        raise prepared
    note, sources = prepared
    if note:  # of a job's many tasks, only one speaks
        _say(note)
    with suppress(OSError):  # the job can be recorded without it
        start_companion(folder, launch)
    return {
        **observing_variables(_ENTRY, folder, os.environ, sources),
        layout.VARIABLE: json.dumps({"launch": launch["id"], "settings": settings}),
        # Kineto would otherwise announce each trace in the job's output.
        "KINETO_LOG_LEVEL": os.environ.get("KINETO_LOG_LEVEL", "6"),
    }


def _describe(
    command: list[str], settings: layout.Settings
) -> tuple[layout.Manifest, layout.Launch]:
    now, host, restarts = time.time(), os.uname().nodename, os.getenv("SLURM_RESTART_COUNT", "")
    manifest: layout.Manifest = {
        "kind": "watch",
        "format": layout.FORMAT,
        "command": replace_secrets("", command, lambda secret: HIDDEN),
        "started_at": now,
        "directory": str(Path.cwd()),
        "commit": current_commit() or None,
        "expbench": metadata.version("expbench"),
        "job": job_name(),
        "settings": settings,
    }
    launch: layout.Launch = {
        "id": f"{host}-{os.getpid()}-{now * 1000:.0f}",
        "host": host,
        "pid": os.getpid(),
        "started_at": now,
        "slurm_job": os.getenv("SLURM_JOB_ID"),
        "slurm_restarts": int(restarts) if restarts.isdecimal() else None,
        "ended_at": None,
        "exit_status": None,
    }
    return manifest, launch


def _original_environment() -> dict[str, str]:
    """Python sets LC_CTYPE for itself if it starts in the C locale."""
    environment = dict(os.environ)
    with suppress(OSError):
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        environment.pop("LC_CTYPE", None)
        environment |= (entry.split("=", 1) for entry in entries if entry.startswith("LC_CTYPE="))  # type: ignore[misc]
    return environment


def _execute(command: list[str], environment: dict[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise ConfigError(f"{command[0]} cannot be run: {error.strerror}.") from None
    # A shell does the same for a script without a `#!` line.
    os.execve("/bin/sh", ["sh", str(shutil.which(command[0])), *command[1:]], environment)


def _say(text: str) -> None:
    with suppress(OSError):
        print(f"expbench: {text}", file=sys.stderr, flush=True)
