"""Starting, monitoring and killing the rank processes of one launch on one node."""

import multiprocessing
import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Self

import psutil

from expbench.config.secret_variables import mask_for
from expbench.launch import rank
from expbench.launch.failures import describe_exit
from expbench.launch.heartbeat import Heartbeat
from expbench.launch.logs import RankLog
from expbench.launch.protocol import Done, Failure, RankReport, Stacks, TimedOut
from expbench.launch.rank_info import NodeLaunch, RankInfo
from expbench.launch.stacks import STACK_TIMEOUT_S, Asked, ask_all, collect_stacks
from expbench.launch.task import task_of
from expbench.system.memory import kernel_oom_kills

_GRACE_PERIOD_S = 0.2
_ORPHAN_TIMEOUT_S = 3.0


@dataclass
class _RankProcess:
    rank: int
    process: BaseProcess
    reports: Connection
    stacks: Connection
    turns: Connection
    recorder: Connection
    heartbeat: Heartbeat
    log: RankLog
    outcome: Done | Failure | None = None

    def asked(self) -> Asked:
        pid = self.process.pid if self.process.is_alive() else None
        is_waiting = bool(self.outcome) or self.heartbeat.is_waiting
        return Asked(pid, self.stacks, self.recorder, is_waiting)


class RankProcesses:
    def __init__(self, node: NodeLaunch, listener: socket.socket | None) -> None:
        job, start, mask = node.job, node.start, mask_for(node.job)
        self._job = job
        self._children: list[_RankProcess] = []
        self._has_reported_end = False
        self._oom_kills = kernel_oom_kills()
        self.logs = [RankLog(node.directory.log_file(number), mask) for number in start.ranks]
        self._own_helpers = _helpers(node.start_method)
        context: Any = multiprocessing.get_context(node.start_method)
        try:
            for index, number in enumerate(start.ranks):
                (reports, report), (stacks, stack) = context.Pipe(False), context.Pipe(False)
                (turn, turns), (recorder, ranks_recorder) = context.Pipe(False), context.Pipe()
                info = RankInfo(
                    rank=number,
                    local_rank=start.first_local_rank + index,
                    node=node,
                    listener=listener if number == 0 else None,
                    runner_pid=os.getpid(),
                    heartbeat=Heartbeat(job),
                    report=report,
                    stack=stack,
                    turn=turn,
                    recorder=ranks_recorder,
                )
                with report, stack, turn, ranks_recorder:
                    process = context.Process(target=rank.main, args=(info,))
                    process.start()
                pipes, log = (reports, stacks, turns, recorder), self.logs[index]
                self._children.append(_RankProcess(number, process, *pipes, info.heartbeat, log))
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.process.kill()
            with suppress(ProcessLookupError, PermissionError):
                assert child.process.pid is not None
                os.killpg(child.process.pid, signal.SIGKILL)  # its compilers and data loaders
        for child in self._children:
            child.process.join()
            child.process.close()
            for pipe in (child.reports, child.stacks, child.turns, child.recorder):
                pipe.close()
        self._kill_orphans()
        for log in self.logs:
            log.tidy(has_ended=True)

    @property
    def is_done(self) -> bool:
        return all(isinstance(child.outcome, Done) for child in self._children)

    def descriptors(self) -> list[int]:
        """Returns file descriptors that become readable when a rank reports or dies.

        A death does not show here if a child process of the rank still holds the pipe open.
        """
        return [child.reports.fileno() for child in self._running()]

    def poll(self) -> Iterator[RankReport | TimedOut]:
        """Yields the events since the last call. `Done` is yielded once, when all ranks finish."""
        for log in self.logs:
            log.tidy()
        oom_kills = kernel_oom_kills()
        for child in self._running():
            yield from self._receive(child)
            if isinstance(child.outcome, Failure):
                yield child.outcome
        self._oom_kills = oom_kills
        late = [child.heartbeat for child in self._running() if child.heartbeat.is_overdue]
        if not self._has_reported_end and (late or self.is_done):
            self._has_reported_end = True
            yield TimedOut(late[0].is_in_step) if late else Done()

    def give_turn(self, steps: int) -> None:
        for child in self._children:
            with suppress(OSError):  # `poll` reports its death
                child.turns.send(steps)

    def stacks(self) -> Stacks:
        if not task_of(self._job).has_agent:
            return collect_stacks({child.rank: child.asked() for child in self._children})
        agents = {child.rank: child.recorder for child in self._children}
        replies = ask_all(agents, 3 * STACK_TIMEOUT_S).values()
        return Stacks(
            {rank: text for reply in replies for rank, text in reply.by_rank.items()},
            [rank for reply in replies for rank in reply.waiting],
            {rank: dumps for reply in replies for rank, dumps in reply.collectives.items()},
            sum(reply.ranks for reply in replies),
            next((reply.no_step for reply in replies if reply.no_step), ""),
        )

    def _kill_orphans(self) -> None:
        """Kills what the ranks started in sessions of their own, which the runner has adopted."""
        deadline = time.monotonic() + _ORPHAN_TIMEOUT_S
        while time.monotonic() < deadline:
            if not (orphans := set(psutil.Process().children()) - self._own_helpers):
                return
            for orphan in orphans:
                with suppress(psutil.Error):
                    orphan.kill()
            psutil.wait_procs(orphans, _GRACE_PERIOD_S)  # their own children are adopted next

    def _running(self) -> list[_RankProcess]:
        return [child for child in self._children if child.outcome is None]

    def _receive(self, child: _RankProcess) -> Iterator[RankReport]:
        """Yields the rank's progress, and sets its outcome if it has ended."""
        try:
            while child.reports.poll():
                if isinstance(report := child.reports.recv(), Done | Failure):
                    child.outcome = report
                    return
                yield from report
        except (EOFError, OSError):
            child.process.join(_GRACE_PERIOD_S)  # its pipe closes a moment before it can be reaped
        if (code := child.process.exitcode) is not None:
            is_oom = kernel_oom_kills() > self._oom_kills
            child.log.tidy(has_ended=True)  # before it is quoted
            child.outcome = describe_exit(child.log.file, child.rank, code, is_oom, self._job)


def _helpers(start_method: str) -> set[psutil.Process]:
    """The runner's children that belong to no launch."""
    if start_method == "spawn":
        resource_tracker.ensure_running()
    return set(psutil.Process().children())
