"""A detached process beside a watched command. It records the command's end, and has a child for
the live updates. The job depends on neither, and both end with it."""

import ctypes
import fcntl
import os
import select
import signal
import struct
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from expbench.system.memory import kernel_oom_kills
from expbench.watch import layout
from expbench.watch.starting.folder import write_launch

_MAX_CLEAN_UP_S = 60
_POLL_S = 0.5
_SYS_PIDFD_OPEN = 434
# From linux/pidfd.h. Since Linux 6.15, a process that is not the parent can learn an exit status.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT, _PIDFD_INFO = 0xC040FF0B, 8, struct.Struct("=Q52xi")


def start_companion(folder: Path, launch: layout.Launch) -> None:
    """It is forked twice, since the command may wait for all its children."""
    pidfd = _own_pidfd()
    if child := os.fork():
        with suppress(ChildProcessError):  # SIGCHLD is ignored
            os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if os.fork() == 0:
            _accompany(folder, launch, _detach(pidfd))
    finally:
        os._exit(0)


def _own_pidfd() -> int | None:
    """By the system call, because conda's Pythons are built without os.pidfd_open."""
    if sys.platform != "linux":
        return None
    pidfd = ctypes.CDLL(None).syscall(_SYS_PIDFD_OPEN, os.getpid(), 0)
    return pidfd if pidfd >= 0 else None


def _detach(pidfd: int | None) -> int | None:
    """Lets go of the command's pipes and directory, and returns where `pidfd` now is."""
    if pidfd is not None:
        pidfd = os.dup2(pidfd, 3)
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(null, descriptor)
    os.closerange(3 if pidfd is None else 4, os.sysconf("SC_OPEN_MAX"))
    os.chdir("/")
    # Slurm sends these to all processes of a job, which may take its time to end.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    for number in (signal.SIGCHLD, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    return pidfd


def _accompany(folder: Path, launch: layout.Launch, pidfd: int | None) -> None:
    def kill_both(*_: object) -> NoReturn:
        os.killpg(0, signal.SIGKILL)  # the group of the session that was made for them
        raise SystemExit

    updates, earlier_kills = None, kernel_oom_kills()
    with suppress(OSError):  # it ends when its input does
        command = [sys.executable, "-P", "-m", "expbench.watch.updating", str(folder)]
        updates = subprocess.Popen(command, stdin=subprocess.PIPE)
    status = wait_for_end(launch["pid"], pidfd)
    ended: layout.Launch = {**launch, "ended_at": time.time(), "exit_status": status}
    ended["oom_kills"] = kernel_oom_kills() - earlier_kills
    signal.signal(signal.SIGALRM, kill_both)
    signal.alarm(_MAX_CLEAN_UP_S)
    with suppress(OSError):
        write_launch(folder, ended)
    if updates:
        updates.communicate()


def wait_for_end(pid: int, pidfd: int | None) -> int | None:
    """The exit status, if the kernel tells it. Older ones do so only for a zombie."""
    if pidfd is None:
        with suppress(ProcessLookupError, PermissionError):
            while (status := _zombies_status(pid)) is None:
                os.kill(pid, 0)
                time.sleep(_POLL_S)
            return status
        return None
    select.select([pidfd], [], [])
    if (status := _zombies_status(pid)) is not None:
        return status
    with suppress(OSError):
        answer = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        known, code = _PIDFD_INFO.unpack(answer)
        if known & _PIDFD_INFO_EXIT:
            return os.waitstatus_to_exitcode(code)
    return None


def _zombies_status(pid: int) -> int | None:
    with suppress(OSError, IndexError, ValueError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        # For a reader without permission, the kernel gives 0 as both wchan and the status.
        state, wchan, code = fields[0], int(fields[32]), int(fields[49])
        if state in (b"Z", b"X") and (code or wchan):  # X: its parent is reaping it
            return os.waitstatus_to_exitcode(code)
    return None
