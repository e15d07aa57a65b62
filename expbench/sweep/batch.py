"""The entry point of the sbatch script: the driver for the jobs of one allocation.

python -m expbench.sweep.batch ROOT TOKEN
"""

import os
import sys
from contextlib import closing
from pathlib import Path

from expbench.config.errors import ConfigError
from expbench.config.secret_variables import mask_for
from expbench.launch.clusters.slurm.allocation import SlurmCluster
from expbench.launch.clusters.slurm.commands import JobState
from expbench.launch.clusters.slurm.ending import announced_state, describe_ending
from expbench.launch.logs import mask_file
from expbench.results.manifest import RootDirectory
from expbench.sweep.kind import kind_of
from expbench.sweep.out_of_memory import store_fixes
from expbench.sweep.plan import planned_jobs
from expbench.sweep.progress import Progress
from expbench.sweep.publish import close_open
from expbench.sweep.signals import interrupt_on_signals
from expbench.sweep.submissions import SubmissionRecord

# The batch script has already run cluster.setup, and srun propagates the resulting environment.
_IN_ALLOCATION_OVERRIDES = {"cluster.allocation": "sweep", "cluster.setup": []}


def main(root: RootDirectory, token: str) -> int:
    if (submission := SubmissionRecord.read(root, token)) is None:
        print("This submission has been withdrawn, or has run already: use `expbench resume`.")
        return 1
    submission.slurm_job = os.environ["SLURM_JOB_ID"]
    submission.write(root)
    jobs = [
        each for each in planned_jobs(root) if root.folder(each.directory) in submission.folders
    ]
    log = submission.log(root)
    mask_file(log, mask_for(*(each.with_secrets().job for each in jobs)))  # cluster.setup's output
    kind, progress = kind_of(root), Progress()
    is_requeued = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
    started = kind.start_allocation(jobs, is_requeued, progress)
    interrupt_on_signals()
    with closing(SlurmCluster()) as cluster:
        try:
            kind.drive(started, lambda job: cluster, progress, changes=_IN_ALLOCATION_OVERRIDES)
        except KeyboardInterrupt:
            if (state := announced_state(log)) in ("CANCELLED", "TIMEOUT"):  # no requeue follows
                ending = describe_ending(submission.slurm_job, JobState(state), log)
                close_open(kind.with_added_jobs(started), *ending)
            return 1
    # A command that waits does this itself, after the allocation has been given back.
    store_fixes([planned for planned in started if not planned.job.cluster.wait], progress)
    return int(any(planned.result().has_failed for planned in started))


if __name__ == "__main__":
    try:
        sys.exit(main(RootDirectory(Path(sys.argv[1])), sys.argv[2]))
    except (ConfigError, OSError) as error:
        sys.exit(f"expbench: {error}")
