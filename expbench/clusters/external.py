"""Someone else's torchrun, srun or mpirun has started us once for each rank.

Rank 0's process is the driver. Every process calls it, and starts a runner for its one rank.
"""

import hmac
import secrets
import socket
import subprocess
from collections.abc import Callable, Sequence

from expbench.clusters.base import Cluster, Fleet
from expbench.clusters.launchers import Place, our_place
from expbench.clusters.local import local_hardware
from expbench.clusters.node import SocketNode
from expbench.clusters.probe import RUNNER, ask_torch
from expbench.clusters.team import Post
from expbench.config import network
from expbench.config.errors import ConfigError, Conflict
from expbench.config.keys import updated
from expbench.config.resolve import complete, with_device
from expbench.config.schema import Job

_INTRODUCTION_S = 5


class ExternalCluster(Cluster):
    def __init__(self, say: Callable[[str], None] = print) -> None:
        super().__init__(say)
        self._place = our_place()
        self._callers: list[Post] = []
        self._own_runner: subprocess.Popen[bytes] | None = None

    def resolve(self, job: Job) -> tuple[Job, list[str]]:
        ranks, warnings = self._place.ranks, []
        if job.world_size not in ("auto", ranks):
            raise Conflict(f"world_size={job.world_size}, but {ranks} ranks were started: omit it.")
        if job.repeats != 1:
            warnings.append("repeats has no effect on cluster=external, which is one launch.")
        job = updated(with_device(job, local_hardware(job)), {"world_size": ranks, "repeats": 1})
        job, more = complete(job)
        return job, warnings + more

    def serve_another_driver(self, job: Job) -> bool:
        if self._place.rank == 0:
            return False
        self._own_runner = _call_driver(self._meet(job, ""), self._place)
        self._own_runner.wait()
        return True

    def check(self, jobs: Sequence[Job]) -> None:
        (job,) = jobs
        fleet = self._fleets.setdefault(self._fleet_key(job), Fleet())
        secret = secrets.token_hex(16)
        with socket.create_server((self._address(job), 0), backlog=job.ranks) as listener:
            host, port = listener.getsockname()
            self._own_runner = _call_driver(self._meet(job, f"{host} {port} {secret}"), self._place)
            listener.settimeout(job.cluster.startup_timeout_s)
            while len(self._callers) < job.ranks:
                connection, (name, _) = listener.accept()
                if numbers := _introduction(connection, secret):
                    rank, local_rank = numbers
                    node = fleet.nodes[str(rank)] = SocketNode(name, fleet.inbox, connection)
                    self._greeted(node, job, toward=None if self._place.is_one_host else host)
                    self._callers.append(Post(node, [rank], local_rank))
        self._callers.sort(key=lambda post: post.ranks)

    def close(self) -> None:
        super().close()
        if self._own_runner:
            self._own_runner.terminate()
            self._own_runner.wait()

    def _posts(self, job: Job, fleet: Fleet) -> list[Post]:
        return self._callers

    def _address(self, job: Job) -> str:
        usual = network.LOOPBACK
        if not self._place.is_one_host:
            usual = network.choose_interface(self._place.store_host)
        interfaces = network.interfaces()
        if (name := job.cluster.interface or usual) not in interfaces:
            raise ConfigError(
                f"cluster.interface={name} is not up. Choose from: {', '.join(interfaces)}."
            )
        return interfaces[name]

    def _meet(self, job: Job, invitation: str) -> str:
        """Rank 0's invitation, passed through the launcher's store."""
        place = self._place
        numbers = (place.store_port, place.rank, place.ranks, job.cluster.startup_timeout_s)
        return ask_torch({}, "meeting", invitation, place.store_host, *map(str, numbers))


def _call_driver(invitation: str, place: Place) -> "subprocess.Popen[bytes]":
    host, port, secret = invitation.split()
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(f"{secret} {place.rank:8} {place.local_rank:8}".encode())
        return subprocess.Popen(RUNNER, stdin=connection.fileno(), stdout=connection.fileno())


def _introduction(connection: socket.socket, secret: str) -> tuple[int, int] | None:
    """A caller's rank and local rank; None for a stranger, such as a port scanner."""
    connection.settimeout(_INTRODUCTION_S)
    try:
        words = connection.recv(len(secret) + 18, socket.MSG_WAITALL).split()
    except OSError:
        words = []
    if len(words) != 3 or not hmac.compare_digest(words[0], secret.encode()):
        connection.close()
        return None
    connection.settimeout(None)
    return int(words[1]), int(words[2])
