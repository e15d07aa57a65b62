"""What the driver needs of a place where ranks run."""

from collections.abc import Callable
from typing import Protocol

from expbench.config.resolve import Hardware
from expbench.config.schema import Job
from expbench.results.samples import Failure, LaunchRequest


class Cluster(Protocol):
    def hardware(self, job: Job) -> Hardware:
        """What the job would run on."""

    def launch(self, job: Job, request: LaunchRequest, tick: Callable[[], None]) -> Failure | None:
        """Runs one launch to its end, calling `tick` now and then while it waits."""

    def close(self) -> None:
        """Ends every process that the cluster started."""
