"""Isolating an agent, and explaining the errors that this may cause in its script."""

import errno
import multiprocessing.util
import os
import re
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from expbench.config.errors import ConfigError
from expbench.config.schema import Job, Script
from expbench.launch.rank_info import NodeLaunch
from expbench.results.directory import RunDirectory
from expbench.script.isolation import landlock, namespace
from expbench.script.isolation.caches import keep_new_entries, without_dataset_caches
from expbench.script.isolation.overlay import Layer
from expbench.script.isolation.paths import LaunchPaths, launch_paths

_NOT_ISOLATED = """\
The script was not started, because this machine cannot keep it from changing your files: \
{namespace_error}, and Landlock {landlock_error}.
  Allow user namespaces: in Docker with `--security-opt seccomp=unconfined --security-opt \
apparmor=unconfined`, and on Ubuntu with `sysctl kernel.apparmor_restrict_unprivileged_userns=0`.
  Or point the script at folders that you can spare, and run it unprotected: script.writable=/"""
_REFUSED = """
  This machine allows no scratch layer ({namespace_error}), so expbench refuses the script's \
writes, and your files are unchanged. If it needs to write, point it at a folder that you can \
spare, and name that in script.writable."""
_OWNED_BY_ANOTHER_USER = """
  Without root, the scratch layer cannot change what is below another user's or group's folder, \
unless an argument names that path, nor a large file of theirs. Pass the script a new folder as an \
argument, or name the path in script.writable."""
_A_MOUNT_POINT = """
  A path in script.writable cannot itself be removed or replaced: name the folder above it. \
Without root, the same goes for a folder or a large file beside a mount point: give the script a \
new folder."""
_LAYER_IS_FULL = """
  The script's writes go to a scratch layer in the temporary folder, and a file that is opened for \
update is copied there whole. Set +env.TMPDIR to a larger disk, or name it in script.writable."""
_ON_ANOTHER_NODE = """
  A node sees what other nodes wrote only after a torch.distributed.barrier() before the first \
step. If ranks pass files at other times, name their folder in script.writable."""


@dataclass(frozen=True)
class Isolation:
    directory: RunDirectory  # the real run directory, by a path that works inside
    scratch: Path
    layers: list[Layer] = field(default_factory=list)
    namespace_error: str | None = None  # why there are no layers, if writes are refused instead
    caches: tuple[Path, Path] | None = None  # the user's cache folder: in the layer, and on disk

    @property
    def is_on(self) -> bool:
        return bool(self.layers or self.namespace_error)

    def keep_downloads(self) -> None:
        if self.caches:
            keep_new_entries(*self.caches)

    def advice(self, error: str, nodes: int) -> str:
        """What to add to an error that the isolation may have caused."""

        def mentions(*numbers: int) -> bool:
            return any(os.strerror(number) in error for number in numbers)

        cannot_open = bool(re.search("cannot be opened|open file failed", error))  # torch.save
        if self.namespace_error and (cannot_open or mentions(errno.EACCES, errno.EXDEV)):
            return _REFUSED.format(namespace_error=self.namespace_error)
        if not self.layers:
            return ""
        if mentions(errno.ENOSPC, errno.EDQUOT) or "file write failed" in error:
            return _LAYER_IS_FULL
        if mentions(errno.EROFS, errno.EBUSY, errno.EXDEV):
            return _A_MOUNT_POINT
        if cannot_open or mentions(errno.EOVERFLOW):
            return _OWNED_BY_ANOTHER_USER
        return _ON_ANOTHER_NODE if nodes > 1 and mentions(errno.ENOENT) else ""


def enter(job: Job, node: NodeLaunch) -> Isolation:
    """Isolates this process and all that it starts."""
    directory, scratch = node.directory, node.scratch
    assert scratch is not None
    paths = launch_paths(job, node.compile_cache)
    if Path("/") in paths.writable:
        return Isolation(directory, scratch)
    # Not a bind mount, through which a script that clears outputs/ would delete our results.
    outside = RunDirectory(_from_outside(directory.path))
    caches = (paths.cache_folder, _from_outside(paths.cache_folder)) if paths.cache_folder else None
    try:
        layers = namespace.enter(paths, scratch)
    except OSError as error:
        namespace_error = str(error.strerror)
        _refuse_writes(paths, scratch, _output_folders(job, directory), namespace_error)
        return Isolation(directory, scratch, namespace_error=namespace_error)
    return Isolation(outside, scratch, layers, caches=caches)


def enter_without_weights(job: Job, scratch: Path) -> Isolation:
    """Like `enter`, for a script that is predicted, and whose tensors hold made-up values."""
    isolation = Isolation(RunDirectory(scratch), scratch)

    def paths_of(script: Script) -> LaunchPaths:
        """A real run would reuse what the script, or Dataset.map, has cached of those values."""
        paths = launch_paths(replace(job, script=script), scratch)
        return replace(paths, writable=without_dataset_caches(paths.writable))

    try:
        layers = namespace.enter(paths_of(replace(job.script, writable=[])), scratch)
        return replace(isolation, layers=layers)
    except OSError as error:
        namespace_error = str(error.strerror)
    if "/" in job.script.writable:
        return isolation
    _refuse_writes(paths_of(job.script), scratch, [], namespace_error)
    return replace(isolation, namespace_error=namespace_error)


def _from_outside(folder: Path) -> Path:
    """A path that still leads to the real folder after this process has changed its namespace."""
    return Path(f"/proc/self/fd/{os.open(folder, os.O_RDONLY)}")


def _output_folders(job: Job, directory: RunDirectory) -> list[Path]:
    """Not the whole run directory, which may also hold the user's files."""
    folders = [directory.samples]
    if job.profiler.trace:
        folders.append(directory.traces)
    if job.profiler.memory and job.device == "cuda":
        folders.append(directory.snapshot_file(0).parent)
    return folders


def _refuse_writes(
    paths: LaunchPaths, scratch: Path, outputs: list[Path], namespace_error: str
) -> None:
    def not_started(landlock_error: str) -> ConfigError:
        reasons = {"namespace_error": namespace_error, "landlock_error": landlock_error}
        return ConfigError(_NOT_ISOLATED.format(**reasons))

    if any(folder.is_relative_to("/dev") for folder in paths.project):
        raise not_started("cannot protect a project in /dev/shm")
    temporary = scratch / "tmp"
    for folder in (temporary, *outputs):
        folder.mkdir(exist_ok=True)
    sockets = Path(multiprocessing.util.get_temp_dir())  # for a DataLoader's workers
    try:
        landlock.allow_writes_only_in([*paths.writable, *outputs, scratch, sockets])
    except OSError as error:
        raise not_started(f"is not available ({error.strerror})") from None
    os.environ["TMPDIR"] = tempfile.tempdir = str(temporary)
