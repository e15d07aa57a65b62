"""Deciding how a launch ended, from what its processes reported and from how they exited."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace

from expbench.launch.protocol import Failure
from expbench.launch.raised import Raised
from expbench.script.agent.endings import Endings
from expbench.script.agent.processes import Process
from expbench.system.memory import kernel_oom_kills

_EXIT_WAIT_S = 5.0  # for the command to exit, after one of its ranks has
_CAUSE_WAIT_S = 1.0  # for the rank that has broken another's connection to report
_ONLY_SAYS_A_CHILD_FAILED = ("ChildFailedError", "CalledProcessError")


class Outcome:
    """A rank's exception ends the launch. Another process's matters only if the command fails."""

    def __init__(self, endings: Endings, pid: int, first_rank: int, ranks: list[Process]) -> None:
        """`pid` is the command's. `ranks` grows as processes take their first step."""
        self._endings, self._pid, self._first_rank, self._ranks = endings, pid, first_rank, ranks
        self._fatal: list[Failure] = []
        self._others: list[Failure] = []
        self._oom_kills = kernel_oom_kills()
        self.code: int | str | None = None  # the command's exit status

    def add_exception(
        self, process: Process, error: Raised, output_end: int, is_fatal: bool
    ) -> None:
        if error.kind in _ONLY_SAYS_A_CHILD_FAILED and process.is_launcher:
            return
        endings = replace(self._endings, log_end=output_end)
        rank = self._rank_of(next((x for x in self._ranks if x.pid == error.child_pid), process))
        if error.child_exit_code:
            failure = endings.exited(error.child_exit_code, rank, self.steps, self._was_oom_kill())
        else:
            failure = endings.raised(error, rank, self.steps)
        (self._fatal if is_fatal else self._others).append(failure)

    def add_failure(self, message: str, rank: int | None = None) -> None:
        self._fatal.append(self._endings.stopped(message, rank))

    @property
    def steps(self) -> int:
        return max((max(1, each.shared.steps) for each in self._ranks), default=0)

    def has_ended(self) -> bool:
        """Whether the command has exited, or has lost a rank and still does not."""
        if self.code is None and (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
            self.code = os.waitstatus_to_exitcode(ended[1])
        gone = self._first_gone()
        is_overdue = gone and time.monotonic() - (gone.gone_at or 0) > _EXIT_WAIT_S
        return self.code is not None or bool(is_overdue)

    def reported(self) -> Failure | None:
        """The failure that a process has reported, unless its cause may yet be found."""
        if not self._fatal:
            return None
        if not (first := _root_cause(self._fatal)).is_secondary:
            return first
        is_settled = time.time() - first.at > _CAUSE_WAIT_S and not self._first_gone()
        return _root_cause([*self._others, first]) if is_settled else None

    def of_the_end(self) -> Failure:
        reports, gone = [*self._others, *self._fatal], self._first_gone()
        if reports and self.code != 0 and not (gone and _root_cause(reports).is_secondary):
            return _root_cause(reports)
        rank = self._rank_of(gone) if gone else self._first_rank
        failure = self._endings.exited(self.code or 0, rank, self.steps, self._was_oom_kill())
        failure.may_be_mismatch |= len(self._ranks) > 1 and bool(self.code)
        return failure

    def _first_gone(self) -> Process | None:
        gone = (each for each in self._ranks if each.gone_at)
        return min(gone, key=lambda each: each.gone_at or 0, default=None)

    def _was_oom_kill(self) -> bool:
        return kernel_oom_kills() > self._oom_kills

    def _rank_of(self, process: Process) -> int:
        return self._first_rank if process.rank is None else process.rank


def _root_cause(failures: Sequence[Failure]) -> Failure:
    return min(failures, key=lambda each: (each.is_secondary, each.at))
