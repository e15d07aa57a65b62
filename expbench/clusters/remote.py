"""Clusters whose runners start on other hosts, each behind a command that passes on its pipes."""

import shutil
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

from expbench.clusters.base import Cluster, Fleet
from expbench.clusters.node import Node, ProcessNode
from expbench.clusters.project import pack, project_folder, relocated
from expbench.clusters.shell import boot
from expbench.clusters.team import NodeLost, Post, Tick
from expbench.config.errors import ConfigError
from expbench.config.hosts import Host
from expbench.config.keys import fingerprint, updated
from expbench.config.nodes import ranks_by_node, with_remote_ranks
from expbench.config.resolve import complete
from expbench.config.schema import Job
from expbench.results.messages import Failure
from expbench.results.samples import LaunchRequest

_HOW_TO_START = "name interface setup python export project ssh_options mpirun_options srun_options"


class RemoteCluster(Cluster):
    def __init__(self, say: Callable[[str], None] = print) -> None:
        super().__init__(say)
        self._archives: dict[Path, bytes] = {}  # packed once, so that a sweep runs one version

    @abstractmethod
    def _hosts(self, job: Job) -> list[Host] | None:
        """None while they are still to be asked for."""

    @abstractmethod
    def _command(self, job: Job, host: str, words: Sequence[str]) -> list[str]:
        """Runs these words on that host."""

    def resolve(self, job: Job) -> tuple[Job, list[str]]:
        return complete(with_remote_ranks(job, self._hosts(job)))

    def check(self, jobs: Sequence[Job]) -> None:
        checked: set[Hashable] = set()
        for job in sorted(map(self._with_project, jobs), key=lambda job: -job.ranks):
            way = self._fleet_key(updated(job, {"env": {}}))
            if not (hosts := {(way, host) for host in self._layout(job)}) <= checked:
                checked |= hosts
                try:
                    self._team(job, tick=lambda: None)
                except NodeLost as error:
                    raise ConfigError(f"{error}\n  {self._advice(job)}") from None

    def launch(self, job: Job, request: LaunchRequest, tick: Tick) -> Failure | None:
        return super().launch(self._with_project(job), request, tick)

    def _advice(self, job: Job) -> str:
        return (
            "Each host must be reachable without a password and have expbench installed: "
            "activate it with cluster.setup, or name its Python with cluster.python."
        )

    def _environment(self) -> Mapping[str, str] | None:
        return None

    def _address(self, host: str) -> str:
        """By which the other hosts know it."""
        return host.rpartition("@")[2]

    def _with_project(self, job: Job) -> Job:
        folder = project_folder(job)
        if folder and folder not in self._archives:
            self._archives[folder] = pack(folder, job)
        job = updated(job, {"cluster.project": folder and str(folder)})
        return relocated(job, folder) if folder else job

    def _fleet_key(self, job: Job) -> Hashable:
        return fingerprint(job.cluster, _HOW_TO_START), super()._fleet_key(job)

    def _layout(self, job: Job) -> dict[str, list[int]]:
        hosts = self._hosts(job)
        assert hosts is not None
        counts = ranks_by_node(job, hosts)
        return {
            host.name: list(range(end - count, end))
            for host, count, end in zip(hosts, counts, accumulate(counts), strict=False)
        }

    def _posts(self, job: Job, fleet: Fleet) -> list[Post]:
        return [
            Post(fleet.node(host, partial(self._start, job, fleet, host)), ranks)
            for host, ranks in self._layout(job).items()
        ]

    def _start(self, job: Job, fleet: Fleet, host: str) -> Node:
        project = job.cluster.project
        words, first_input = boot(job.cluster, self._archives[Path(project)] if project else None)
        command = self._command(job, host, words)
        if not shutil.which(command[0]):
            raise ConfigError(f"cluster={job.cluster.name} needs {command[0]} on your PATH.")
        node = ProcessNode(host, fleet.inbox, command, self._environment())
        node.send(first_input)
        peers = [other.name for other in self._hosts(job) or () if other.name != host]
        return self._greeted(node, job, toward=self._address(peers[0] if peers else host))
