"""A rank's sign of life, in memory that it shares with its runner."""

import time
from multiprocessing.sharedctypes import RawArray

from expbench.config.schema import Job

# The runner notices a hang first, while every rank still has its stack to show.
_COLLECTIVE_MARGIN_S = 30


class Pulse:
    def __init__(self, job: Job) -> None:
        self._limits = (job.cluster.startup_timeout_s, job.cluster.step_timeout_s)
        self._state = RawArray("d", 2)  # the deadline, and whether it is a timed step's
        self.beat()

    def beat(self, is_in_step: bool = False) -> None:
        """Starts the clock again, with the allowance of a timed step or of anything else."""
        self._state[:] = time.monotonic() + self._limits[is_in_step], is_in_step

    def collective_timeout_s(self, is_in_step: bool = False) -> float:
        return self._limits[is_in_step] + _COLLECTIVE_MARGIN_S

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self._state[0]

    @property
    def is_in_step(self) -> bool:
        return bool(self._state[1])
