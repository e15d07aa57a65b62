"""Runners on the nodes of the allocation that we are in: the user's salloc, or our own sbatch."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from functools import cache

from expbench.clusters.hosts import option_words
from expbench.clusters.remote import RemoteCluster
from expbench.clusters.slurm.commands import gpus_by_node, hostnames
from expbench.clusters.team import Tick
from expbench.config.hosts import Host
from expbench.config.keys import updated
from expbench.config.schema import Job
from expbench.results.messages import Failure
from expbench.results.samples import LaunchRequest

_CPUS_PER_GPU_RANK = 4  # with one, Python and NCCL's threads would take turns
_SIGNAL_PATIENCE_S = 3
# The allocation's totals, which srun would take for the size of each one-node step.
_TOTALS = re.compile(
    r"SLURM_(NTASKS|NPROCS|GPUS$|GPUS_PER_|(SPANK_)?(CPU|GPU|TRES)_BIND|CPUS_PER_|TRES_PER_TASK)"
    r"|SRUN_CPUS"
)
_ONLY_WHEN_SUBMITTING = (
    "partition account qos constraint job_name time_min mem_gb gpu_type exclusive sbatch_options "
    "wait max_jobs"
)


def is_submitted(job: Job) -> bool:
    """Whether the job is to get an allocation of its own, rather than run in the present one."""
    cluster = job.cluster
    is_outside = "SLURM_JOB_ID" not in os.environ
    return cluster.name == "slurm" and (
        is_outside or cluster.allocation == "job" or cluster.dry_run
    )


class SlurmCluster(RemoteCluster):
    def resolve(self, job: Job) -> tuple[Job, list[str]]:
        job, warnings = super().resolve(job)
        cluster = job.cluster
        if not is_submitted(job):
            warnings += [
                f"cluster.{name} has no effect inside an allocation: use cluster.allocation=job."
                for name in _ONLY_WHEN_SUBMITTING.split()
                if getattr(cluster, name) != getattr(Job().cluster, name)
            ]
        elif not (cluster.cpus_per_rank or cluster.exclusive):
            usual = 1 if job.device == "cpu" else _CPUS_PER_GPU_RANK
            job = updated(job, {"cluster.cpus_per_rank": max(cluster.threads_per_rank or 1, usual)})
        return job, warnings

    def launch(self, job: Job, request: LaunchRequest, tick: Tick) -> Failure | None:
        failure = super().launch(job, request, tick)
        if failure and failure.at == 0 and failure.status == "failed":
            time.sleep(_SIGNAL_PATIENCE_S)  # if Slurm is ending the job, let its signal say so
        return failure

    def _hosts(self, job: Job) -> list[Host] | None:
        return None if is_submitted(job) else [Host(name) for name in _cpus_by_node()]

    def _command(self, job: Job, host: str, words: Sequence[str]) -> list[str]:
        step = ["--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={host}", "--export=ALL"]
        step += [f"--cpus-per-task={_cpus_by_node()[host]}", "--mpi=none", "--quiet"]
        # A step would inherit the job's request, such as one GPU a task, or more than one node has.
        if gpus := _gpus_by_node(os.environ["SLURM_JOB_ID"]).get(host):
            step.append(f"--gpus={gpus}")
        return ["srun", *step, *option_words(job.cluster.srun_options), *words]

    def _advice(self, job: Job) -> str:
        return "Check cluster.srun_options, cluster.setup and cluster.python."

    def _environment(self) -> Mapping[str, str]:
        return {name: value for name, value in os.environ.items() if not _TOTALS.match(name)}

    def _with_project(self, job: Job) -> Job:
        return updated(job, {"cluster.project": None})  # Slurm's nodes share our files


_gpus_by_node = cache(gpus_by_node)


def _cpus_by_node() -> dict[str, int]:
    return _parse_nodes(os.environ["SLURM_JOB_NODELIST"], os.environ["SLURM_JOB_CPUS_PER_NODE"])


@cache
def _parse_nodes(node_list: str, cpus: str) -> dict[str, int]:
    """`cpus` is written as in 72(x2),36."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", cpus)
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    return dict(zip(hostnames(node_list), counts, strict=True))
