"""Clusters that start runners on other hosts, through a command's stdin and stdout."""

import shutil
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from pathlib import Path

from expbench.config.errors import ConfigError
from expbench.config.hosts import Host
from expbench.config.keys import fingerprint, updated
from expbench.config.nodes import ranks_by_node, with_remote_ranks
from expbench.config.resolve import Resolved, complete
from expbench.config.schema import Job
from expbench.launch.clusters.base import Cluster
from expbench.launch.clusters.project import pack, project_folder, relocated
from expbench.launch.supervisor import LaunchObserver, NodeLost, Turns
from expbench.results.records import LaunchRequest

_RUNNER_SETTINGS = (
    "name interface setup python export project ssh_options mpirun_options srun_options"
)


class RemoteCluster(Cluster):
    def __init__(self, say: Callable[[str], None] = print) -> None:
        super().__init__(say)
        self._archives: dict[Path, bytes] = {}  # packed once, so that a sweep runs one version

    @abstractmethod
    def _hosts(self, job: Job) -> list[Host] | None:
        """Returns the job's hosts, or None if they have not been allocated yet."""

    def resolve(self, job: Job) -> Resolved:
        return complete(with_remote_ranks(job, self._hosts(job)))

    def check(self, jobs: Sequence[Job]) -> None:
        checked: set[Hashable] = set()
        for job in sorted(map(self._with_project, jobs), key=lambda job: -job.processes):
            runner_key = self._pool_key(updated(job, {"env": {}}))
            if not (hosts := {(runner_key, host) for host in self._layout(job)}) <= checked:
                checked |= hosts
                try:
                    self._supervisor(job, self._pool_key(job), LaunchObserver())
                except NodeLost as error:
                    raise ConfigError(f"{error}\n  {self._advice(job)}") from None

    def preload(self, job: Job, rank_module: str, takes_turns: bool) -> None:
        super().preload(self._with_project(job), rank_module, takes_turns)

    def launch(self, job: Job, request: LaunchRequest, observer: LaunchObserver) -> Turns:
        return super().launch(self._with_project(job), request, observer)

    def _advice(self, job: Job) -> str:
        return (
            "Each host must be reachable without a password and have expbench installed: "
            "activate it with cluster.setup, or name its Python with cluster.python."
        )

    def _address(self, host: str) -> str:
        """Returns the address at which the other hosts reach this host."""
        return host.rpartition("@")[2]

    def _with_project(self, job: Job) -> Job:
        folder = project_folder(job)
        if folder and folder not in self._archives:
            self._archives[folder] = pack(folder, job)
        job = updated(job, {"cluster.project": folder and str(folder)})
        return relocated(job, folder) if folder else job

    def _pool_key(self, job: Job) -> Hashable:
        return fingerprint(job.cluster, _RUNNER_SETTINGS), super()._pool_key(job)

    def _layout(self, job: Job) -> dict[str, list[int]]:
        hosts = self._hosts(job)
        assert hosts is not None
        counts = ranks_by_node(job, hosts)
        return {
            host.name: list(range(end - count, end))
            for host, count, end in zip(hosts, counts, accumulate(counts), strict=False)
        }

    def _peer_address(self, job: Job, host: str) -> str:
        """An address on the network that the ranks of `host` are to use."""
        peers = (other.name for other in self._hosts(job) or () if other.name != host)
        return self._address(next(peers, host))


def installed(job: Job, program: str) -> str:
    if not shutil.which(program):
        raise ConfigError(f"cluster={job.cluster.name} needs {program} on your PATH.")
    return program
