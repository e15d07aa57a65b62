"""A launch's scratch folder, which a host's ranks share. It may hold whole checkpoints."""

import fcntl
import os
import platform
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from expbench.launch.protocol import Start

_MIN_ABANDONED_S = 10  # a folder is locked a moment after it is made


def launch_scratch(token: str, start: Start) -> AbstractContextManager[Path]:
    return scratch_folder(f"{token}-{start.store[1]}-{start.ranks_on_host[0]}")


@contextmanager
def scratch_folder(name: str) -> Iterator[Path]:
    """Also deletes the scratch folders that killed runners have left."""
    parent, prefix = Path(tempfile.gettempdir()).resolve(), f"expbench-on-{platform.node()}-"
    for other in parent.glob(f"{prefix}*"):
        _remove_if_abandoned(other)
    folder = parent / f"{prefix}{name}"
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user")
    lock = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_SH)
        yield folder
    finally:
        _remove(folder)
        os.close(lock)


def _remove_if_abandoned(folder: Path) -> None:
    with suppress(OSError):
        status = folder.lstat()
        if status.st_uid == os.geteuid() and time.time() - status.st_mtime > _MIN_ABANDONED_S:
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(folder)
            finally:
                os.close(lock)


def _remove(folder: Path) -> None:
    """Fixes permissions first: an overlay leaves a folder that even its owner may not enter."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
