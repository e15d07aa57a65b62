"""A job on a remote cluster: its settings, and how its ranks are spread over nodes."""

import re
from collections.abc import Sequence
from pathlib import Path

from expbench.config.errors import ConfigError, Conflict
from expbench.config.hosts import Host, listed_hosts
from expbench.config.keys import is_variable_name, updated
from expbench.config.mesh import fewest_ranks, has_open_axis
from expbench.config.schema import Cluster, Job

# What expbench works out for each job, or needs for its own use.
_OUR_SBATCH_OPTIONS = {
    "nodes": "world_size and cluster.ranks_per_node",
    "ntasks": "world_size",
    "ntasks-per-node": "cluster.ranks_per_node",
    "cpus-per-task": "cluster.cpus_per_rank",
    "gpus-per-task": "cluster.gpus_per_node",
    "array": "a sweep",
    "wait": "cluster.wait",
}


def checked_cluster(cluster: Cluster) -> Cluster:
    """With its paths made absolute."""
    for name in ("hostfile", "project"):
        if (path := getattr(cluster, name)) not in (None, "auto"):
            cluster = updated(cluster, {name: str(Path(path).expanduser().absolute())})
    if cluster.dry_run and cluster.name not in ("slurm", "ec2"):
        raise ConfigError(f"cluster={cluster.name} has no dry run: it is for slurm and ec2.")
    if cluster.name in ("ssh", "mpi"):
        if bool(cluster.hosts) == bool(cluster.hostfile):
            raise ConfigError(
                f"cluster={cluster.name} needs either cluster.hosts=[A,B] or cluster.hostfile=F."
            )
        listed_hosts(cluster)
    if cluster.name == "ec2":
        for name, example in (("instance_type", "g5.12xlarge"), ("image", "ami-0123456789abcdef0")):
            if not getattr(cluster, name):
                raise ConfigError(f"cluster=ec2 needs cluster.{name}, such as {example}.")
    for name in cluster.export:
        if not is_variable_name(name):
            raise ConfigError(f"cluster.export takes names, not {name}: use +env.NAME=VALUE.")
    for option in cluster.sbatch_options:
        if not (match := re.fullmatch(r"--([a-z][a-z-]*)(=.*)?", option)):
            raise ConfigError(f"cluster.sbatch_options holds {option}: write '--name=value'.")
        if instead := _OUR_SBATCH_OPTIONS.get(match[1]):
            raise ConfigError(f"cluster.sbatch_options cannot set --{match[1]}: use {instead}.")
    return cluster


def with_remote_ranks(job: Job, hosts: Sequence[Host] | None) -> Job:
    """`hosts` is None where nodes are there for the asking."""
    cluster, gpus = job.cluster, job.cluster.gpus_per_node
    device = ("cuda" if gpus else "cpu") if job.device == "auto" else job.device
    if device != "cpu" and (cluster.ranks_per_node or 1) > gpus:
        needed = cluster.ranks_per_node or 1
        raise Conflict(
            f"device={device} needs a GPU for each rank of a node, but cluster.gpus_per_node="
            f"{gpus}: say how many a node has ({needed} or more), or use device=cpu."
        )
    job = updated(job, {"device": device})
    if job.world_size == "auto":
        room = sum(_capacity(job, host) or 1 for host in hosts or [Host("")])
        takes_all = has_open_axis(job.parallelism)
        fewest = fewest_ranks(job.parallelism)
        is_limited = any(_capacity(job, host) for host in hosts or ()) or device != "cpu"
        ranks = (room if is_limited else max(room, fewest)) if takes_all else fewest
        job = updated(job, {"world_size": ranks})
    return updated(job, {"cluster.ranks_per_node": max(ranks_by_node(job, hosts))})


def ranks_by_node(job: Job, hosts: Sequence[Host] | None) -> list[int]:
    """Nodes are filled in order. CPU ranks with no limit are spread evenly over listed hosts."""
    if hosts is None:
        hosts = [Host("")] * -(-job.ranks // (_capacity(job, Host("")) or job.ranks))
    limits = [_capacity(job, host) for host in hosts]
    if all(limits) and (room := sum(filter(None, limits))) < job.ranks:
        raise Conflict(
            f"world_size={job.ranks} is more than the {room} ranks that fit on "
            f"{len(hosts)} node(s): add nodes or slots, or raise cluster.ranks_per_node."
        )
    unplaced = job.ranks - sum(filter(None, limits))
    share = max(1, -(-unplaced // max(1, limits.count(None))))
    counts: list[int] = []
    for limit in limits:
        if left := job.ranks - sum(counts):
            counts.append(min(left, limit or share))
    return counts


def _capacity(job: Job, host: Host) -> int | None:
    gpus = job.cluster.gpus_per_node if job.device != "cpu" else None
    return min(filter(None, (job.cluster.ranks_per_node, host.slots, gpus)), default=None)
