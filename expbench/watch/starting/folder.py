"""Choosing and preparing a watched run's folder. Many tasks of one job may do so at once."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from expbench.config.errors import ConfigError
from expbench.script.startup import PACKAGE
from expbench.watch import layout

# All that the recorder imports.
SOURCES = (
    *("script/site/*.py", "script/observer/**/*.py", "script/imports.py", "script/counting.py"),
    *("system/errors.py", "system/secrets.py", "watch/layout.py", "watch/recorder/*.py"),
    *("measure/out_of_memory/*.py", "measure/optimizers.py", "system/code.py", "system/memory.py"),
    *("compat/allocator.py", "compat/autograd.py", "compat/modules.py"),
    *("compat/__init__.py", "measure/__init__.py"),
    *("__init__.py", "script/__init__.py", "system/__init__.py", "watch/__init__.py"),
)
_PARTIAL = ".partial"
# The one part of a command that differs between the nodes or tasks of a job.
_RANK_FLAG = re.compile(r"\b((?:node|machine|local|global)[-_])?rank[= ]\d+", re.IGNORECASE)
_JOB_VARIABLES = {"SLURM_JOB_ID": "slurm", "PMIX_NAMESPACE": "mpi", "TORCHELASTIC_RUN_ID": "run"}


def job_name() -> str | None:
    """What all tasks of a job share, also after a requeue."""
    for variable, kind in _JOB_VARIABLES.items():
        if (value := os.environ.get(variable, "none")) not in ("", "none"):
            return f"{kind}-{re.sub(r'[^A-Za-z0-9.]+', '-', value)[:80]}"
    return None


def default_folder(manifest: layout.Manifest) -> Path:
    if job := manifest["job"]:  # one job may run several commands
        digest = hashlib.sha256(_without_rank(manifest["command"]).encode(errors="replace"))
        return Path("outputs", f"{job}_{digest.hexdigest()[:8]}")
    return Path("outputs", datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f"))


def claim(folder: Path, manifest: layout.Manifest, launch: layout.Launch) -> bool:
    """Returns whether this is the folder's first launch."""
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder} is a file: set hydra.run.dir to a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / layout.MANIFEST
    has_files = any(not each.name.endswith(_PARTIAL) for each in folder.iterdir())
    if has_files and not file.exists():
        raise ConfigError(f"{folder} is not empty: set hydra.run.dir to a new folder.")
    is_first = not has_files and _create(file, json.dumps(manifest, indent=2), launch["id"])
    if not (is_first or _continues(file, manifest, launch)):
        raise ConfigError(
            f"{folder} holds the run of another command: set hydra.run.dir to a new folder."
        )
    for name in (layout.LAUNCHES, layout.RANKS, layout.TRACES, layout.HANGS, layout.SOURCES):
        (folder / name).mkdir(exist_ok=True)
    return is_first


def write_launch(folder: Path, launch: layout.Launch) -> None:
    file = folder / layout.LAUNCHES / f"{launch['id']}.json"
    file.with_suffix(_PARTIAL).write_text(json.dumps(launch, indent=2))
    file.with_suffix(_PARTIAL).replace(file)


def copy_sources(folder: Path, launch_id: str) -> Path:
    """Each version gets its own copy, so that no later launch changes that of a running job."""
    files = sorted(file for pattern in SOURCES for file in PACKAGE.glob(pattern))
    contents = {file.relative_to(PACKAGE): file.read_bytes() for file in files}
    copy = folder / layout.SOURCES / hashlib.sha256(b"".join(contents.values())).hexdigest()[:12]
    if copy.exists():
        return copy
    staged = copy.with_name(f"{launch_id}{_PARTIAL}")
    try:
        for name, content in contents.items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).write_bytes(content)
        staged.rename(copy)
    except OSError:
        shutil.rmtree(staged, ignore_errors=True)
        if not copy.exists():  # otherwise another task was quicker
            raise
    return copy


def _create(file: Path, content: str, launch_id: str) -> bool:
    """Returns False if another task has. A hard link makes the file appear whole, and only once."""
    temporary = file.with_name(f".{launch_id}{_PARTIAL}")
    try:
        temporary.write_text(content)
        try:
            file.hardlink_to(temporary)
        except FileExistsError:
            return False
        except OSError:  # this file system has no hard links
            temporary.replace(file)
        return True
    finally:
        temporary.unlink(missing_ok=True)


def _continues(file: Path, manifest: layout.Manifest, launch: layout.Launch) -> bool:
    """After a requeue, a batch script may add a flag to resume with."""
    with suppress(ValueError, KeyError, TypeError):
        earlier = json.loads(file.read_bytes())
        is_requeue = bool(launch["slurm_restarts"]) and earlier["job"] == manifest["job"]
        is_same = _without_rank(earlier["command"]) == _without_rank(manifest["command"])
        return earlier["format"] == layout.FORMAT and (is_requeue or is_same)
    return False


def _without_rank(command: Sequence[str]) -> str:
    return _RANK_FLAG.sub("", " ".join(command))
