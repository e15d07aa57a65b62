"""The node runner: starts fresh ranks for each launch, and ends them all if one fails.

    python -m expbench.engine.runner SCRATCH

Each line of standard input is a LaunchRequest, answered by a line on standard output: null, or the
Failure. The end of the input means that the driver is done or dead, and stops everything.
"""

import hashlib
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from expbench.engine import rank
from expbench.engine.failures import first_failure
from expbench.engine.forking import Forker
from expbench.results.directory import RunDirectory
from expbench.results.samples import Failure, Launch, LaunchRequest

_LOOPBACK = "127.0.0.1"
# After a failure, for a rank that is the true cause but was slower to die than its peers.
_GRACE_S = 0.5
# A rank's death normally wakes us at once, but not while a child of its own holds its pipe.
_CHECK_INTERVAL_S = 1.0


class Runner:
    def __init__(self, scratch: Path, requests: BinaryIO) -> None:
        self._scratch = scratch
        self._requests = requests
        self._forker = Forker()

    def launch(self, request: LaunchRequest) -> Failure | None:
        directory = RunDirectory(Path(request.directory))
        job = directory.read_job()
        start_method = self._forker.prepare(job)
        context: Any = multiprocessing.get_context(start_method)
        cache = self._scratch / hashlib.sha256(os.fsencode(directory.path)).hexdigest()[:16]

        ranks: list[BaseProcess] = []
        try:
            # Bound here and handed over, so that no other program can take the port meanwhile.
            with socket.create_server((_LOOPBACK, 0)) as listener:
                for number in range(job.ranks):
                    seat = rank.Seat(
                        rank=number,
                        local_rank=number,
                        local_ranks=job.ranks,
                        address=listener.getsockname(),
                        listener=listener if number == 0 else None,
                        compile_cache=cache,
                        start_method=start_method,
                        runner_pid=os.getpid(),
                    )
                    ranks.append(context.Process(target=rank.main, args=(request, seat)))
                    ranks[-1].start()
            failed = self._watch(ranks, directory, request.launch)
        finally:
            _end(ranks)

        if failed or request.launch in ("verify", job.repeats - 1):  # launch 0 must start cold
            shutil.rmtree(cache, ignore_errors=True)
        return first_failure(directory, request.launch, failed) if failed else None

    def _watch(
        self, ranks: Sequence[BaseProcess], directory: RunDirectory, launch: Launch
    ) -> dict[int, int]:
        """Waits for the launch to end, and returns the exit codes of the ranks that failed."""
        deadline = None
        while True:
            codes = [process.exitcode for process in ranks]
            failed = {
                number: code
                for number, code in enumerate(codes)
                if code is not None and not directory.record_file(launch, number).exists()
            }
            running = [p.sentinel for p, code in zip(ranks, codes, strict=True) if code is None]
            if failed and deadline is None:
                deadline = time.monotonic() + _GRACE_S
            timeout = _CHECK_INTERVAL_S if deadline is None else deadline - time.monotonic()
            if not running or timeout <= 0:
                return failed
            ready = wait([self._requests.fileno(), *running], timeout)
            if self._requests.fileno() in ready:
                raise EOFError  # nothing is sent during a launch, so the driver has gone
            for process in ranks:
                if process.sentinel in ready:
                    process.join(_GRACE_S)  # its pipe closes a moment before it can be reaped


def _end(ranks: Sequence[BaseProcess]) -> None:
    started = [(process, process.pid) for process in ranks if process.pid]
    for process, pid in started:
        process.kill()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)  # what it started: compilers, data loaders
    for process, _ in started:
        process.join()
        process.close()


def main() -> None:
    scratch = Path(sys.argv[1])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # Move our two pipes aside, where neither a library's print nor a model's input() reaches them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    runner = Runner(scratch, requests)
    with suppress(EOFError, BrokenPipeError):
        for line in requests:
            failure = runner.launch(msgspec.json.decode(line, type=LaunchRequest))
            replies.write(msgspec.json.encode(failure) + b"\n")
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
