"""Jobs that go through Slurm's queue. Each allocation has a driver of its own: see sweep.batch."""

import os
import subprocess
import time
from collections import ChainMap, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from expbench.config.secret_variables import mask_for
from expbench.launch.clusters.slurm import commands
from expbench.launch.clusters.slurm.commands import JobState, SlurmError
from expbench.launch.clusters.slurm.ending import describe_ending
from expbench.launch.clusters.slurm.script import batch_script, request_key
from expbench.launch.logs import mask_file
from expbench.results.directory import write_atomically
from expbench.results.manifest import RootDirectory
from expbench.results.schema import Error
from expbench.sweep.kind import Kind
from expbench.sweep.plan import PlannedJob
from expbench.sweep.progress import Progress
from expbench.sweep.publish import close_open
from expbench.sweep.submissions import SubmissionRecord
from expbench.system.secrets import Mask

_POLL_S = (1.0, 10.0)  # starts fast for short jobs, then backs off to spare the controller
_MAX_RETRY_S = 60.0  # between attempts to reach a controller that is down
_CANCEL_TIMEOUT_S = 20
_RUN_BATCH = ("-P", "-u", "-m", "expbench.sweep.batch")


@dataclass
class Submission:
    """One sbatch submission, and the jobs that run in its allocation."""

    record: SubmissionRecord
    jobs: list[PlannedJob]
    state: JobState | None = None

    def script(self, root: RootDirectory, with_secrets: bool = False) -> str:
        arguments = [*_RUN_BATCH, str(root.path), self.record.token]
        jobs = [each.job if with_secrets else each.stored_job for each in self.jobs]
        return batch_script(jobs, self.record.log(root), arguments)

    @property
    def mask(self) -> Mask:
        return mask_for(*(each.job for each in self.jobs))


def plan_submissions(jobs: Sequence[PlannedJob], root: RootDirectory) -> list[Submission]:
    groups: dict[object, list[PlannedJob]] = {}
    for planned in jobs:
        # Jobs that are compared as they run need one driver, and the same nodes.
        allocation = planned.job.cluster.allocation
        is_shared = allocation == "sweep" or (allocation == "auto" and planned.is_compared)
        key = request_key(planned.job) if is_shared else id(planned)
        groups.setdefault(key, []).append(planned)
    return [
        Submission(SubmissionRecord([root.folder(each.directory) for each in group]), group)
        for group in groups.values()
    ]


class SlurmQueue:
    def __init__(self, kind: Kind, progress: Progress) -> None:
        self._kind, self._root, self._progress = kind, kind.root, progress
        self._unsubmitted = deque[Submission]()
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._has_adopted = self._is_unreachable = False
        self._standing = ""
        self.live: list[Submission] = []

    def adopt(self, jobs: Sequence[PlannedJob]) -> None:
        """Starts tracking the submissions that an earlier command made for these jobs."""
        self._has_adopted = True  # they may be another user's
        by_folder = {self._root.folder(planned.directory): planned for planned in jobs}
        for record in SubmissionRecord.all_in(self._root):
            if own := [by_folder[folder] for folder in record.folders if folder in by_folder]:
                self.live.append(Submission(record, list(self._kind.with_added_jobs(own))))

    def submit(self, jobs: Sequence[PlannedJob]) -> None:
        self._unsubmitted += plan_submissions(jobs, self._root)
        with self._surviving_an_outage():
            self._submit_up_to_limit()

    def wait(self) -> None:
        pause = _POLL_S[0]
        while self._unsubmitted or any(
            submission.jobs[0].job.cluster.wait for submission in self.live
        ):
            for _ in range(round(pause)):
                self._root.stop_if_asked()
                time.sleep(1)
            with self._surviving_an_outage():
                self.poll()
                self._submit_up_to_limit()
            self._print_standing()
            growth, longest = (2, _MAX_RETRY_S) if self._is_unreachable else (1.1, _POLL_S[1])
            pause = min(pause * growth, longest)

    def poll(self) -> None:
        """Updates the Slurm states, and finalizes jobs that an ended allocation left unfinished."""
        numbers = self._job_numbers()
        states = commands.states(numbers, not self._has_adopted) if numbers else {}
        for submission in list(self.live):
            number = submission.record.slurm_job or ""
            before, submission.state = submission.state, states.get(number, JobState())
            if submission.state.can_never_start:
                commands.cancel([number])
            if submission.state.can_never_start or submission.state.has_ended:
                self._finalize(submission, submission.state)
            elif submission.state != before and submission.state.state != "COMPLETING":
                self._print_status(submission, describe_state(submission))

    def cancel(self) -> None:
        self._unsubmitted.clear()
        commands.cancel(self._job_numbers())
        deadline = time.monotonic() + _CANCEL_TIMEOUT_S
        self.poll()
        while self.live and time.monotonic() < deadline:
            time.sleep(_POLL_S[0])
            self.poll()

    def close(self) -> None:
        if self._watchdog:
            self._watchdog.kill()
            self._watchdog.communicate()

    def _job_numbers(self) -> list[str]:
        return [number for submission in self.live if (number := submission.record.slurm_job)]

    @contextmanager
    def _surviving_an_outage(self) -> Iterator[None]:
        """Running jobs do not need Slurm's controller, so keep waiting for it while it is down."""
        try:
            yield
        except SlurmError as error:
            if not self._is_unreachable:
                self._progress.say(f"warning: Slurm does not answer, so expbench waits: {error}")
            self._is_unreachable = True
        else:
            self._is_unreachable = False

    def _submit_up_to_limit(self) -> None:
        while self._unsubmitted:
            cluster = self._unsubmitted[0].jobs[0].job.cluster
            is_full = len(self.live) >= cluster.max_jobs
            if is_full and cluster.wait:
                return
            # With cluster.wait=false nothing submits the rest later, so use Slurm dependencies.
            self._submit_one(
                self._unsubmitted.popleft(), self.live[-cluster.max_jobs] if is_full else None
            )

    def _submit_one(self, submission: Submission, after: Submission | None) -> None:
        root, record, cluster = self._root, submission.record, submission.jobs[0].job.cluster
        write_atomically(record.script(root), os.fsencode(submission.script(root)))
        record.write(root)
        self.live.append(submission)
        try:
            options = _dependency(cluster.sbatch_options, after)
            secrets = dict(ChainMap(*(each.secrets.variables for each in submission.jobs)))
            script = submission.script(root, with_secrets=True)
            record.slurm_job = commands.submit(script, options, secrets)
        except SlurmError as error:
            # sbatch may have failed after submitting. A job that started writes its number here.
            record.slurm_job = (SubmissionRecord.read(root, record.token) or record).slurm_job
            if record.slurm_job is None:
                self._withdraw(submission, error)
                return
        if cluster.wait:
            self._add_to_watchdog(record.slurm_job)
        record.write(root)
        self._print_status(submission, f"submitted as Slurm job {record.slurm_job}")

    def _withdraw(self, submission: Submission, error: SlurmError) -> None:
        if error.is_transient:
            submission.record.remove(self._root)
            submission.record.script(self._root).unlink()
            self.live.remove(submission)
            self._unsubmitted.extendleft(plan_submissions(submission.jobs, self._root))
            raise error
        message = submission.mask("\n  ".join(str(error).splitlines()))
        close_open(submission.jobs, "failed", Error(None, message))
        self._finalize(submission, JobState())

    def _add_to_watchdog(self, number: str) -> None:
        """Registers a Slurm job with the watchdog process.

        The watchdog cancels its jobs when its stdin closes, which happens if the driver is killed.
        """
        self._watchdog = self._watchdog or subprocess.Popen(
            ["sh", "-c", "read -r jobs; exec scancel --quiet $jobs"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=commands.outside_any_job(),
            start_new_session=True,
        )
        assert self._watchdog.stdin is not None
        with suppress(BrokenPipeError):
            os.write(self._watchdog.stdin.fileno(), f"{number} ".encode())

    def _finalize(self, submission: Submission, state: JobState) -> None:
        record = submission.record
        jobs = self._kind.with_added_jobs(submission.jobs)
        for planned in jobs:
            with suppress(FileNotFoundError):
                os.listdir(planned.directory.path)  # noqa: PTH208 (refreshes the NFS cache)
        log = record.log(self._root)
        mask_file(log, submission.mask)
        close_open(jobs, *describe_ending(record.slurm_job, state, log))
        record.remove(self._root)
        self.live.remove(submission)
        for planned in jobs:
            self._progress.job_ended(planned.result(), planned.directory)

    def _print_standing(self) -> None:
        if self.live:
            before, self._standing = self._standing, self._kind.standing()
            if self._standing != before:
                self._progress.tell(self._standing)

    def _print_status(self, submission: Submission, message: str) -> None:
        self._progress.news([planned.blank for planned in submission.jobs], message)


def describe_state(submission: Submission) -> str:
    assert submission.state is not None
    state, reason, nodes, _ = submission.state
    detail = f" on {nodes}" if nodes else f" ({reason})" if reason != "None" else ""
    return f"Slurm job {submission.record.slurm_job} is {state.lower()}{detail}"


def _dependency(sbatch_options: Sequence[str], after: Submission | None) -> list[str]:
    if not after:
        return []
    own = [each.partition("=")[2] for each in sbatch_options if each.startswith("--dependency=")]
    return ["--dependency=" + ",".join([*own, f"afterany:{after.record.slurm_job}"])]
