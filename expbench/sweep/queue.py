"""Jobs that go through Slurm's queue. Each allocation has a driver of its own: see sweep.batch."""

import os
import subprocess
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from expbench.clusters.slurm import commands
from expbench.clusters.slurm.commands import JobState, SlurmError
from expbench.clusters.slurm.ending import describe_ending
from expbench.clusters.slurm.script import batch_script, request_key
from expbench.report.progress import Progress
from expbench.results.directory import write_whole
from expbench.results.manifest import Root
from expbench.results.schema import Error
from expbench.results.submissions import Submission
from expbench.sweep.plan import PlannedJob
from expbench.sweep.record import close_open

_POLL_S = (1.0, 10.0)  # from quick, for short jobs, to light on the controller
_CANCEL_PATIENCE_S = 20
_RUN_BATCH = ("-P", "-u", "-m", "expbench.sweep.batch")


@dataclass
class Ticket:
    """One allocation, with the jobs that it is for."""

    submission: Submission
    jobs: list[PlannedJob]
    state: JobState | None = None

    def script(self, root: Root) -> str:
        arguments = [*_RUN_BATCH, str(root.path), self.submission.token]
        return batch_script([each.job for each in self.jobs], self.submission.log(root), arguments)


def tickets_for(jobs: Sequence[PlannedJob], root: Root) -> list[Ticket]:
    groups: dict[object, list[PlannedJob]] = {}
    for planned in jobs:
        is_shared = planned.job.cluster.allocation == "sweep"
        key = request_key(planned.job) if is_shared else id(planned)
        groups.setdefault(key, []).append(planned)
    return [
        Ticket(Submission([root.folder(each.directory) for each in group]), group)
        for group in groups.values()
    ]


class Queue:
    def __init__(self, root: Root, progress: Progress) -> None:
        self._root, self._progress = root, progress
        self._unsent = deque[Ticket]()
        self._guardian: subprocess.Popen[bytes] | None = None
        self.live: list[Ticket] = []

    def adopt(self, jobs: Sequence[PlannedJob]) -> None:
        """What an earlier command submitted."""
        by_folder = {self._root.folder(planned.directory): planned for planned in jobs}
        for submission in Submission.all_in(self._root):
            if own := [by_folder[folder] for folder in submission.folders if folder in by_folder]:
                self.live.append(Ticket(submission, own))

    def submit(self, jobs: Sequence[PlannedJob]) -> None:
        self._unsent += tickets_for(jobs, self._root)
        self._top_up()

    def wait(self) -> None:
        pause = _POLL_S[0]
        while self._unsent or any(ticket.jobs[0].job.cluster.wait for ticket in self.live):
            for _ in range(round(pause)):
                self._root.stop_if_asked()
                time.sleep(1)
            pause = min(pause * 1.1, _POLL_S[1])
            with suppress(SlurmError):  # a busy controller; ask again
                self.poll()
            self._top_up()

    def poll(self) -> None:
        """Closes the jobs of every allocation that has ended without doing so itself."""
        numbers = [number for ticket in self.live if (number := ticket.submission.slurm_job)]
        states = commands.states(numbers) if numbers else {}
        for ticket in list(self.live):
            number = ticket.submission.slurm_job or ""
            before, ticket.state = ticket.state, states.get(number, JobState())
            if ticket.state.is_hopeless:
                commands.cancel([number])
            if ticket.state.is_hopeless or ticket.state.has_ended:
                self._settle(ticket, ticket.state)
            elif ticket.state != before and ticket.state.state != "COMPLETING":
                self._tell(ticket, describe_state(ticket))

    def cancel(self) -> None:
        self._unsent.clear()
        commands.cancel([number for ticket in self.live if (number := ticket.submission.slurm_job)])
        deadline = time.monotonic() + _CANCEL_PATIENCE_S
        self.poll()
        while self.live and time.monotonic() < deadline:
            time.sleep(_POLL_S[0])
            self.poll()

    def close(self) -> None:
        if self._guardian:
            self._guardian.kill()
            self._guardian.communicate()

    def _top_up(self) -> None:
        while self._unsent:
            cluster = self._unsent[0].jobs[0].job.cluster
            is_full = len(self.live) >= cluster.max_jobs
            if is_full and cluster.wait:
                return
            # With nobody waiting to submit the rest, Slurm itself has to hold them back.
            self._send(self._unsent.popleft(), self.live[-cluster.max_jobs] if is_full else None)

    def _send(self, ticket: Ticket, after: Ticket | None) -> None:
        root, submission, cluster = self._root, ticket.submission, ticket.jobs[0].job.cluster
        write_whole(submission.script(root), os.fsencode(ticket.script(root)))
        submission.write(root)
        self.live.append(ticket)
        try:
            options = list(_dependency(cluster.sbatch_options, after))
            submission.slurm_job = commands.submit(submission.script(root), options)
        except SlurmError as refusal:
            close_open(ticket.jobs, "failed", Error(None, "\n  ".join(str(refusal).splitlines())))
            self._settle(ticket, JobState())
            return
        if cluster.wait:
            self._guard(submission.slurm_job)
        submission.write(root)
        self._tell(ticket, f"submitted as Slurm job {submission.slurm_job}")

    def _guard(self, number: str) -> None:
        """A process that cancels our jobs if its input ends, as it does when we are killed."""
        self._guardian = self._guardian or subprocess.Popen(
            ["sh", "-c", "read -r jobs; exec scancel --quiet $jobs"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=commands.outside_any_job(),
            start_new_session=True,
        )
        assert self._guardian.stdin is not None
        with suppress(BrokenPipeError):
            os.write(self._guardian.stdin.fileno(), f"{number} ".encode())

    def _settle(self, ticket: Ticket, state: JobState) -> None:
        submission = ticket.submission
        for planned in ticket.jobs:
            os.listdir(planned.directory.path)  # noqa: PTH208 (has NFS look again)
        log = submission.log(self._root)
        close_open(ticket.jobs, *describe_ending(submission.slurm_job, state, log))
        submission.remove(self._root)
        self.live.remove(ticket)
        for planned in ticket.jobs:
            self._progress.job_ended(planned.result(), planned.directory)

    def _tell(self, ticket: Ticket, news: str) -> None:
        self._progress.news([planned.blank for planned in ticket.jobs], news)


def describe_state(ticket: Ticket) -> str:
    assert ticket.state is not None
    state, reason, nodes = ticket.state
    detail = f" on {nodes}" if nodes else f" ({reason})" if reason != "None" else ""
    return f"Slurm job {ticket.submission.slurm_job} is {state.lower()}{detail}"


def _dependency(sbatch_options: Sequence[str], after: Ticket | None) -> Iterator[str]:
    if after:
        own = [
            each.partition("=")[2] for each in sbatch_options if each.startswith("--dependency=")
        ]
        yield "--dependency=" + ",".join([*own, f"afterany:{after.submission.slurm_job}"])
