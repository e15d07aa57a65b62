"""The rank processes of one launch on one node, as their runner sees them."""

import multiprocessing
import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self

from expbench.config.schema import Job
from expbench.engine import rank
from expbench.engine.failures import kernel_oom_kills, sudden_death
from expbench.engine.pulse import Pulse
from expbench.results.directory import RunDirectory
from expbench.results.messages import Done, Failure, Overdue, Start

_STACK_PATIENCE_S = 2.0
_SETTLE_S = 0.2


@dataclass
class _Member:
    number: int
    process: BaseProcess
    reports: Connection
    stacks: Connection
    pulse: Pulse
    outcome: Done | Failure | None = None


class Crew:
    def __init__(
        self,
        job: Job,
        start: Start,
        directory: RunDirectory,
        listener: socket.socket | None,
        compile_cache: Path,
        start_method: str,
    ) -> None:
        self._directory = directory
        self._members: list[_Member] = []
        self._has_concluded = False
        self._oom_kills = kernel_oom_kills()
        context: Any = multiprocessing.get_context(start_method)
        try:
            for place, number in enumerate(start.ranks):
                (reports, report), (stacks, stack) = context.Pipe(False), context.Pipe(False)
                seat = rank.Seat(
                    rank=number,
                    local_rank=start.first_local_rank + place,
                    start=start,
                    directory=directory,
                    listener=listener if number == 0 else None,
                    compile_cache=compile_cache,
                    start_method=start_method,
                    runner_pid=os.getpid(),
                    pulse=Pulse(job),
                    report=report,
                    stack=stack,
                )
                with report, stack:
                    process = context.Process(target=rank.main, args=(seat,))
                    process.start()
                self._members.append(_Member(number, process, reports, stacks, seat.pulse))
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for member in self._members:
            member.process.kill()
            with suppress(ProcessLookupError, PermissionError):
                assert member.process.pid is not None
                os.killpg(member.process.pid, signal.SIGKILL)  # its compilers and data loaders
        for member in self._members:
            member.process.join()
            for resource in (member.process, member.reports, member.stacks):
                resource.close()

    @property
    def is_done(self) -> bool:
        return all(isinstance(member.outcome, Done) for member in self._members)

    def handles(self) -> list[int]:
        """Ready when there is news, unless a dead rank's own child still holds its pipe."""
        return [member.reports.fileno() for member in self._members if member.outcome is None]

    def news(self) -> Iterator[Done | Failure | Overdue]:
        oom_kills = kernel_oom_kills()
        for member in self._members:
            if member.outcome is None:
                member.outcome = self._outcome(member)
                if isinstance(member.outcome, Failure):
                    yield member.outcome
        self._oom_kills = oom_kills
        late = [m.pulse for m in self._members if m.outcome is None and m.pulse.is_overdue]
        if not self._has_concluded and (late or self.is_done):
            self._has_concluded = True
            yield Overdue(late[0].is_in_step) if late else Done()

    def stacks(self) -> dict[int, str]:
        """Of the ranks that answer; one that is stopped, or stuck in the kernel, cannot."""
        for member in self._members:
            if member.process.pid and member.process.is_alive():
                os.kill(member.process.pid, rank.STACK_SIGNAL)
        deadline = time.monotonic() + _STACK_PATIENCE_S
        answered = [m for m in self._members if m.stacks.poll(max(0, deadline - time.monotonic()))]
        time.sleep(_SETTLE_S)  # a stack is written a word at a time
        texts = {m.number: os.read(m.stacks.fileno(), 1 << 16) for m in answered}
        return {number: text.decode(errors="replace") for number, text in texts.items() if text}

    def _outcome(self, member: _Member) -> Done | Failure | None:
        if member.reports.poll():
            with suppress(EOFError, OSError):
                return member.reports.recv()
            member.process.join(_SETTLE_S)  # its pipe closes a moment before it can be reaped
        if (code := member.process.exitcode) is None:
            return None
        is_oom = kernel_oom_kills() > self._oom_kills
        return sudden_death(self._directory.log_file(member.number), member.number, code, is_oom)
