"""Resolving a job for hardware that is only described by a profile."""

from dataclasses import replace

from expbench.config.errors import Conflict
from expbench.config.hardware import Profile
from expbench.config.keys import updated
from expbench.config.mesh import fewest_ranks, has_open_axis
from expbench.config.resolve import complete
from expbench.config.schema import Job, Profiler


def resolve_for(job: Job, profile: Profile) -> tuple[Job, list[str]]:
    """Fills in a job's `auto` and unset values, as on a cluster of this hardware."""
    if job.device not in ("auto", profile.device):
        raise Conflict(f"hardware={profile.name} is for device={profile.device}: remove device.")
    cluster, options = job.cluster, job.parallelism
    per_node = cluster.ranks_per_node or cluster.gpus_per_node or profile.gpus_per_node
    ranks = job.world_size
    if not isinstance(ranks, int):
        ranks = per_node if has_open_axis(options) and not profile.is_cpu else 0
        ranks = max(ranks, fewest_ranks(options))
    cores = (profile.threads or 1) * profile.gpus_per_node
    threads = cluster.threads_per_rank or max(1, cores // min(ranks, per_node))
    shape = {"cluster.ranks_per_node": per_node, "cluster.threads_per_rank": threads}
    job = replace(job, device=profile.device, world_size=ranks, profiler=Profiler(trace=False))
    job, found = complete(updated(job, shape))
    return job, [warning.message for warning in found]
