"""What a batch script runs: the driver of one allocation.

python -m expbench.sweep.batch ROOT TOKEN
"""

import os
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from expbench.clusters.slurm.allocation import SlurmCluster
from expbench.clusters.slurm.commands import JobState
from expbench.clusters.slurm.ending import RESTARTED, announced_state, describe_ending
from expbench.config.keys import updated
from expbench.report.progress import Progress
from expbench.results.manifest import Root
from expbench.results.schema import FINISHED
from expbench.results.submissions import Submission
from expbench.sweep.driver import Driver
from expbench.sweep.plan import planned_jobs
from expbench.sweep.record import close_open
from expbench.sweep.signals import interrupt_on_signals

# The script has run the set-up, and srun passes on what it did.
_IN_HERE = {"cluster.allocation": "sweep", "cluster.setup": []}


def main(root: Root, token: str) -> int:
    if (submission := Submission.read(root, token)) is None:
        print("This submission has been withdrawn, or has run already: use `expbench resume`.")
        return 1
    submission.slurm_job = os.environ["SLURM_JOB_ID"]
    submission.write(root)
    jobs = [
        replace(planned, job=updated(planned.job, _IN_HERE))
        for planned in planned_jobs(root)
        if root.folder(planned.directory) in submission.folders
        and planned.result().status not in FINISHED
    ]
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        print(f"{RESTARTED}, since Slurm has requeued this job.")
        for planned in jobs:
            planned.directory.start_afresh(planned.directory.read_job(), planned.blank)

    progress = Progress()
    progress.announce([planned.blank for planned in jobs], root.path)
    interrupt_on_signals()
    with closing(SlurmCluster()) as cluster:
        try:
            Driver(lambda job: cluster, progress).run(jobs)
        except KeyboardInterrupt:
            log = submission.log(root)
            if (state := announced_state(log)) in ("CANCELLED", "TIMEOUT"):  # no requeue follows
                close_open(jobs, *describe_ending(submission.slurm_job, JobState(state), log))
            return 1
    return int(any(planned.result().has_failed for planned in jobs))


if __name__ == "__main__":
    sys.exit(main(Root(Path(sys.argv[1])), sys.argv[2]))
