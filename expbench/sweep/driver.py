"""Running planned jobs one launch at a time, in the rounds that a policy chooses."""

import random
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from expbench.config.schema import Job
from expbench.config.secret_variables import mask_for
from expbench.launch.clusters.base import Cluster
from expbench.launch.protocol import Failure, StepProgress
from expbench.launch.supervisor import LaunchObserver, Turns
from expbench.results.directory import require_present
from expbench.results.records import LaunchRequest
from expbench.results.warnings import failed_after_timing
from expbench.sweep.history import JobHistory
from expbench.sweep.largest_batch import find_largest_batch
from expbench.sweep.plan import PlannedJob
from expbench.sweep.policy import Policy
from expbench.sweep.progress import Progress
from expbench.sweep.turns import CannotTakeTurns, LiveLaunch, Side, run_in_turns
from expbench.system.git import current_commit


class Driver(LaunchObserver):
    def __init__(
        self,
        cluster_of: Callable[[Job], Cluster],
        progress: Progress,
        policy: Policy,
        stop_if_asked: Callable[[], None],
    ) -> None:
        self._cluster_of, self._progress, self._stop_if_asked = cluster_of, progress, stop_if_asked
        self._policy = policy
        self._can_take_turns = True
        self._rng = random.Random()

    def run(self, jobs: Sequence[PlannedJob]) -> None:
        commit = current_commit()
        histories = [JobHistory(planned, commit) for planned in jobs]
        policy = self._policy
        counts = [history.launches_left for history in histories] or [None]
        with self._progress.running(None if None in counts else sum(filter(None, counts))):
            for history in histories:
                if self._has_batch_size(history):
                    self._verify(history)
            while True:
                chosen = policy.next_round(histories)
                histories += [history for history in chosen if history not in histories]
                for history in set(histories).difference(chosen):
                    if history.is_open:
                        history.publish("ok")
                if not chosen:
                    return
                for history in chosen:
                    history.seconds = 0.0
                    self._verify(history)
                if not policy.only_verifies:
                    timed = [history for history in chosen if history.is_open]
                    self._run_round(timed, policy.takes_turns and self._can_take_turns)
                    for history in timed:  # a script's first timed launch may call for more checks
                        self._verify(history)

    def tick(self) -> None:
        self._progress.tick()
        self._stop_if_asked()

    def on_progress(self, progress: StepProgress) -> None:
        self._progress.step_done(progress)

    def on_notice(self, text: str) -> None:
        self._progress.say(f"    {text}")

    def is_overdue(self) -> bool:
        return self._policy.is_overdue()

    def _verify(self, history: JobHistory) -> None:
        while history.is_open and history.needs_verification and self._has_batch_size(history):
            self._launch(history, None)

    def _run_round(self, chosen: Sequence[JobHistory], in_turns: bool) -> None:
        name = secrets.token_hex(6)
        if in_turns and len(chosen) == 2 and all(history.task.takes_turns for history in chosen):
            try:
                self._launch_in_turns(chosen, name)
            except CannotTakeTurns as reason:
                self._can_take_turns = False
                self._progress.say(f"warning: {reason.warning.message}")
                for history in chosen:
                    history.warn(reason.warning)
            else:
                return
        for history in chosen:
            started = time.monotonic()
            if self._has_batch_size(history):
                self._launch(history, name)
            history.seconds = time.monotonic() - started

    def _has_batch_size(self, history: JobHistory) -> bool:
        """For train.batch_size=max, searches for the size first. The job ends if none fits."""

        def launch(attempt: JobHistory) -> Failure | None:
            self._stop_if_asked()
            cluster = self._cluster_of(attempt.job)
            return LiveLaunch(cluster.launch(attempt.job, attempt.request(None), self)).failure

        if history.needs_batch_size:
            find_largest_batch(history, launch, self._progress)
            if history.result.error:
                self._progress.job_ended(history.result, history.directory)
        return not history.needs_batch_size

    def _launch(self, history: JobHistory, round_name: str | None) -> None:
        request = history.request(round_name)
        self._finish(history, request, LiveLaunch(self._start(history, request)).failure)

    def _launch_in_turns(self, pair: Sequence[JobHistory], round_name: str) -> None:
        requests = [replace(history.request(round_name), takes_turns=True) for history in pair]
        sides = [
            Side(history.job, self._start(history, request), request.steps, history.has_taken_turns)
            for history, request in zip(pair, requests, strict=True)
        ]
        launches = run_in_turns(sides, self._rng)
        for history, request, launch in zip(pair, requests, launches, strict=True):
            self._finish(history, request, launch.failure)
            history.seconds = launch.seconds

    def _start(self, history: JobHistory, request: LaunchRequest) -> Turns:
        self._stop_if_asked()
        require_present(history.directory.job_file)
        history.directory.forget_launch(request.launch)
        if history.result.status == "pending":
            history.publish("running")
        self._progress.launch_started(
            history.job, history.result, history.directory, request.launch
        )
        return (yield from self._cluster_of(history.job).launch(history.job, request, self))

    def _finish(self, history: JobHistory, request: LaunchRequest, failure: Failure | None) -> None:
        require_present(history.directory.job_file)
        left = history.launches_left or 1
        if request.describes_environment:
            history.read_environment()
        if failure and history.has_saved(request.launch):
            if failure.status != "cancelled":  # which the driver does when the budget ends
                message = mask_for(history.job)(failure.error.message)
                history.warn(failed_after_timing(failure.error.rank, message))
            failure = None
        if failure:
            history.publish(failure.status, failure.error)
        else:
            history.append(request.launch)
            history.publish("ok" if history.launches_left == 0 else "running")
        done = 1 if history.is_open else left
        self._progress.launch_ended(history.result, history.directory, request.launch, done)
