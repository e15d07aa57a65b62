"""The interface of a cluster: how it resolves a job's config, and how it starts node runners."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence

from expbench.config.errors import ConfigError
from expbench.config.resolve import Resolved
from expbench.config.schema import Job
from expbench.launch import protocol
from expbench.launch.connection import RunnerConnection
from expbench.launch.pool import RunnerPool, stop_runners
from expbench.launch.supervisor import (
    LaunchObserver,
    LaunchSupervisor,
    NodeAssignment,
    NodeLost,
    Turns,
)
from expbench.results.records import LaunchRequest
from expbench.results.schema import Error

_MAX_POOLS = 4  # each runner holds torch in memory


class Cluster(ABC):
    sends_files = True  # if false, the ranks write straight into the run directory
    watches_link = False  # if true, a runner exits when it stops hearing from the driver

    def __init__(self, say: Callable[[str], None] = print) -> None:
        self._say = say
        self._token = secrets.token_hex(6)
        self._pools: dict[Hashable, RunnerPool] = {}
        self._busy: set[Hashable] = set()  # the pools of launches that await a turn

    @abstractmethod
    def resolve(self, job: Job) -> Resolved:
        """Fills in the job's `auto` and unset values. Raises Conflict if it cannot run here."""

    @abstractmethod
    def _assignments(self, job: Job, pool: RunnerPool) -> list[NodeAssignment]:
        """Assigns the job's ranks to runners, and starts any runner that the pool lacks."""

    def check(self, jobs: Sequence[Job]) -> None:  # noqa: B027 (some have nothing to check)
        """Called before anything is written. Raises ConfigError if a host cannot run the jobs."""

    def dry_run(self, jobs: Sequence[Job]) -> str:
        """Returns the request that would be sent, for a cluster that allocates its nodes."""
        raise NotImplementedError

    def serve_another_driver(self, job: Job) -> bool:
        """If another process is the job's driver, serves it until the job ends and returns True."""
        return False

    def preload(self, job: Job, rank_module: str, takes_turns: bool) -> None:
        """Has the runners import torch while the caller does other work. Call `check` first.

        Launches that take turns need a second set of runners.
        """
        key = self._pool_key(job)
        for pool in (key, _second(key)) if takes_turns else (key,):
            self._supervisor(job, pool, LaunchObserver()).preload(rank_module)

    def launch(self, job: Job, request: LaunchRequest, observer: LaunchObserver) -> Turns:
        """One launch, which runs while the generator is advanced. Closing it kills its ranks."""
        key = self._pool_key(job)
        key = _second(key) if key in self._busy else key
        try:
            supervisor = self._supervisor(job, key, observer)
            self._busy.add(key)
            return (yield from supervisor.launch(request, self.sends_files))
        except BaseException as error:
            self._pools.pop(key, RunnerPool()).close()
            if isinstance(error, NodeLost):
                return error.failure
            if isinstance(error, ConfigError):
                return protocol.Failure("failed", Error(None, str(error)), at=0.0)
            raise
        finally:
            self._busy.discard(key)

    def close(self) -> None:
        """Ends every process that the cluster started."""
        pools, self._pools = self._pools, {}
        stop_runners(node for pool in pools.values() for node in pool.nodes.values())

    def _pool_key(self, job: Job) -> Hashable:
        """Each distinct `env` has its own runners, since libraries read variables on import."""
        return job.cluster.python, *sorted(job.env.items())

    def _supervisor(self, job: Job, key: Hashable, observer: LaunchObserver) -> LaunchSupervisor:
        if key not in self._pools and len(self._pools) == _MAX_POOLS:
            # Jobs are launched round-robin, so the newest pool is the last to be needed again.
            newest = next(each for each in reversed(self._pools) if each not in self._busy)
            self._pools.pop(newest).close(keep_caches=True)
        pool = self._pools.setdefault(key, RunnerPool())
        supervisor = LaunchSupervisor(job, self._assignments(job, pool), pool.inbox, observer)
        supervisor.check_nodes()
        return supervisor

    def _configured(self, node: RunnerConnection, job: Job, toward: str | None) -> RunnerConnection:
        interface = job.cluster.interface
        node.send(protocol.Configure(self._token, job.env, toward, interface, self.watches_link))
        node.sends_keep_alives = self.watches_link
        return node


def _second(pool_key: Hashable) -> Hashable:
    """A runner runs one launch at a time, so a concurrent second launch needs its own pool."""
    return "second", pool_key
