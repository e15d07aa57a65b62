"""What the driver needs of a place where ranks run, and what all such places have in common."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from expbench.clusters.node import Inbox, Node
from expbench.clusters.team import NodeLost, Post, Team, Tick
from expbench.config.errors import ConfigError
from expbench.config.schema import Job
from expbench.results import messages
from expbench.results.samples import LaunchRequest
from expbench.results.schema import Error

_MAX_FLEETS = 4  # each runner holds torch in memory
_STOP_PATIENCE_S = 5


@dataclass
class Fleet:
    """The runners that serve one environment. They outlive a launch, to import torch only once."""

    inbox: Inbox = field(default_factory=Inbox)
    nodes: dict[str, Node] = field(default_factory=dict)

    def node(self, name: str, start: Callable[[], Node]) -> Node:
        if name in self.nodes and not self.nodes[name].is_alive:
            _dismiss([self.nodes.pop(name)])
        if name not in self.nodes:
            self.nodes[name] = start()
        return self.nodes[name]


class Cluster(ABC):
    is_mirrored = True  # whether ranks' files are sent to the driver, rather than written in place

    def __init__(self, say: Callable[[str], None] = print) -> None:
        self._say = say
        self._token = secrets.token_hex(6)
        self._fleets: dict[Hashable, Fleet] = {}

    @abstractmethod
    def resolve(self, job: Job) -> tuple[Job, list[str]]:
        """The job with nothing left open, and warnings. Raises Conflict if it cannot run here."""

    @abstractmethod
    def _posts(self, job: Job, fleet: Fleet) -> list[Post]:
        """Who starts which of the job's ranks. Adds to the fleet any runner that it lacks."""

    def check(self, jobs: Sequence[Job]) -> None:  # noqa: B027 (some have nothing to check)
        """Before anything is written. Raises ConfigError if a host is not fit for these jobs."""

    def dry_run(self, jobs: Sequence[Job]) -> str:
        """What would be asked for, on a cluster that rents its nodes."""
        raise NotImplementedError

    def serve_another_driver(self, job: Job) -> bool:
        """Does so to the end, if that is this process's part in the job."""
        return False

    def launch(self, job: Job, request: LaunchRequest, tick: Tick) -> messages.Failure | None:
        """Runs one launch to its end, calling `tick` now and then while it waits."""
        try:
            return self._team(job, tick).launch(request, self.is_mirrored)
        except BaseException as error:
            _dismiss(list(self._fleets.pop(self._fleet_key(job), Fleet()).nodes.values()))
            if isinstance(error, NodeLost):
                return error.failure
            if isinstance(error, ConfigError):
                return messages.Failure("failed", Error(None, str(error)), at=0.0)
            raise

    def close(self) -> None:
        """Ends every process that the cluster started."""
        fleets, self._fleets = self._fleets, {}
        _dismiss([node for fleet in fleets.values() for node in fleet.nodes.values()])

    def _fleet_key(self, job: Job) -> Hashable:
        """Libraries read variables as they are imported, so each `env` has runners of its own."""
        return tuple(sorted(job.env.items()))

    def _team(self, job: Job, tick: Tick) -> Team:
        key = self._fleet_key(job)
        if key not in self._fleets and len(self._fleets) == _MAX_FLEETS:
            # Jobs come in rounds, so the newest is needed last.
            leaving = list(self._fleets.popitem()[1].nodes.values())
            for node in leaving:
                node.send(messages.Leave())
            _dismiss(leaving)
        fleet = self._fleets.setdefault(key, Fleet())
        team = Team(job, self._posts(job, fleet), fleet.inbox, tick)
        team.assemble()
        return team

    def _greeted(self, node: Node, job: Job, toward: str | None) -> Node:
        node.send(messages.Greeting(self._token, job.env, toward, job.cluster.interface))
        return node


def _dismiss(nodes: Sequence[Node]) -> None:
    for node in nodes:
        node.hang_up()
    deadline = time.monotonic() + _STOP_PATIENCE_S
    for node in nodes:
        node.finish(deadline)
