"""The user's own files, packed for hosts that do not share our file system."""

import io
import os
import re
import subprocess
import tarfile
from collections.abc import Iterator
from pathlib import Path

from expbench.config.errors import ConfigError
from expbench.config.keys import flatten, updated
from expbench.config.references import source_file
from expbench.config.schema import Job

MAX_BYTES = 256 << 20
_REFERENCES = ("model.factory", "model.builder", "compiler.backend")
_LEFT_BEHIND = (".git", "__pycache__", "node_modules")
_NOT_PROJECTS = ("pyvenv.cfg", "conda-meta", "multirun.yaml", "samples/environment.json")


def project_folder(job: Job) -> Path | None:
    """What `cluster.project` comes to: under `auto`, nothing unless the job names a file."""
    if job.cluster.project != "auto":
        return Path(job.cluster.project) if job.cluster.project else None
    here, sources = Path.cwd(), list(_sources(job))
    words = re.findall(r"[\w.~/$-]+", " ".join(job.cluster.setup))
    words += [job.model.name] if job.model.library == "hf" else []
    if outside := [file for file in sources if not file.is_relative_to(here)]:
        return outside[0].parent
    names_a_file = any(os.path.exists(word) and word[0] != "/" for word in words)  # noqa: PTH110
    return here if sources or names_a_file else None


def relocated(job: Job, folder: Path) -> Job:
    """The job as a host must see it, which works in its own copy of the folder."""
    settings, prefix = flatten(job), os.path.join(folder, "")  # noqa: PTH118
    inside = [key for key in _REFERENCES if str(settings[key]).startswith(prefix)]
    return updated(job, {key: settings[key].removeprefix(prefix) for key in inside})


def pack(folder: Path, job: Job) -> bytes:
    if not folder.is_dir():
        raise ConfigError(f"cluster.project: there is no folder {folder}.")
    files, size = [], 0
    tracked = _known_to_git(folder)
    needed = {file for file in _sources(job) if file.is_relative_to(folder)}
    obeys_git = tracked and needed <= tracked
    for file in _walk(folder):
        if obeys_git and file not in tracked:
            continue
        files.append(file)
        if (size := size + file.stat().st_size + tarfile.BLOCKSIZE) > MAX_BYTES:
            raise ConfigError(
                f"{folder} is over the {MAX_BYTES >> 20} MiB that are carried to each host: name a "
                "smaller cluster.project, or use cluster.project=null if the hosts have the files."
            )
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1, dereference=True) as archive:
        for file in files:
            archive.add(file, file.relative_to(folder))
    return packed.getvalue()


def _sources(job: Job) -> Iterator[Path]:
    settings = flatten(job)
    for key in _REFERENCES:
        if ":" in (reference := settings[key] or "") and (file := source_file(reference)):
            yield file


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [
            name
            for name in folders
            if name not in _LEFT_BEHIND
            and not any(os.path.lexists(Path(parent, name, sign)) for sign in _NOT_PROJECTS)
        ]
        yield from (file for name in names if (file := Path(parent, name)).is_file())


def _known_to_git(folder: Path) -> set[Path]:
    """All that it does not ignore; empty outside a repository."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    try:
        names = subprocess.run(command, cwd=folder, capture_output=True).stdout.split(b"\0")
    except OSError:
        return set()
    listed = {folder / os.fsdecode(name) for name in names if name}
    return listed.union(*(_walk(path) for path in listed if path.is_dir()))  # submodules
