"""A list of hosts, reached with ssh or through Open MPI."""

import shlex
from collections.abc import Sequence

from expbench.clusters.remote import RemoteCluster
from expbench.config.errors import ConfigError
from expbench.config.hosts import Host, listed_hosts
from expbench.config.schema import Job

# After the user's own, since ssh keeps the first value that it is given.
_SSH_DEFAULTS = "BatchMode=yes ConnectTimeout=10 ServerAliveInterval=3 ServerAliveCountMax=3"


class SshCluster(RemoteCluster):
    def _hosts(self, job: Job) -> list[Host] | None:
        return listed_hosts(job.cluster)

    def _command(self, job: Job, host: str, words: Sequence[str]) -> list[str]:
        defaults = [f"-o{option}" for option in _SSH_DEFAULTS.split()]
        return ["ssh", "-T", *self._ssh_options(job), *defaults, host, shlex.join(words)]

    def _ssh_options(self, job: Job) -> list[str]:
        return option_words(job.cluster.ssh_options)


class MpiCluster(SshCluster):
    """An mpirun for each host, because only its first process gets our input."""

    def _command(self, job: Job, host: str, words: Sequence[str]) -> list[str]:
        options = option_words(job.cluster.mpirun_options)
        if "--bind-to" not in options:  # or a node's ranks would all share one core
            options += ["--bind-to", "none"]
        if ssh_options := self._ssh_options(job):
            options += ["--mca", "plm_rsh_args", " ".join(ssh_options)]
        return ["mpirun", "-np", "1", "--host", host, *options, *words]


def option_words(items: Sequence[str]) -> list[str]:
    """`'-p 22'` is two words. A value that stands alone is one, whatever it holds."""
    words: list[str] = []
    for item in items:
        is_flag_and_value = item.startswith("-") and " " in item.partition("=")[0]
        try:
            words += shlex.split(item) if is_flag_and_value else [item]
        except ValueError as error:
            raise ConfigError(f"Cannot read the option {item}: {str(error).lower()}.") from None
    return words
