"""The folder of `expbench tune`. Its policy makes the jobs as it goes, from the folder alone."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from expbench.config.errors import ConfigError
from expbench.config.schema import Job
from expbench.launch.clusters.base import Cluster
from expbench.report.document import Document
from expbench.report.wandb import send_to_wandb
from expbench.results.schema import Result
from expbench.sweep.driver import Driver
from expbench.sweep.exits import JOB_FAILED, OK
from expbench.sweep.kind import Kind
from expbench.sweep.plan import PlannedJob, planned_jobs
from expbench.sweep.progress import Progress
from expbench.sweep.report.files import write_report
from expbench.tune.files import Space, TuningState
from expbench.tune.fixes import store_fixes
from expbench.tune.outcome import Tuning
from expbench.tune.report import tuning_document

_LEAST_LEFT = 0.2  # of a search's budget, so that it can still confirm its winner


class TuneKind(Kind):
    name = "tune"
    names_a_winner = True

    def drive(
        self,
        jobs: Sequence[PlannedJob],
        cluster_of: Callable[[Job], Cluster],
        progress: Progress,
        stop_if_asked: Callable[[], None] = lambda: None,
        changes: Mapping[str, Any] | None = None,
    ) -> None:
        # Imported late, because numpy would slow `status`.
        from expbench.tune.exploration import SpaceTuner
        from expbench.tune.script_tuner import ScriptTuner

        policy = ScriptTuner if Space.read(self.root.path).grows else SpaceTuner
        tuner = policy(self, progress, changes or {})
        Driver(cluster_of, progress, tuner, stop_if_asked).run([])

    def with_added_jobs(self, jobs: Sequence[PlannedJob]) -> Sequence[PlannedJob]:
        return planned_jobs(self.root)

    def start_allocation(
        self, jobs: Sequence[PlannedJob], is_requeued: bool, progress: Progress
    ) -> Sequence[PlannedJob]:
        return []

    def conclude(self, ran: Sequence[PlannedJob], progress: Progress) -> None:
        """Only the winner goes to W&B."""
        tuning, folder = self.tuning(), self.root.path
        store_fixes(tuning, folder, progress)
        results = self.ordered(list(tuning.results.values()))
        write_report(results, folder, tuning_document(tuning, folder))
        if tuning.state.is_finished and tuning.best:
            send_to_wandb([tuning.best], folder, progress.say)

    def to_resume(
        self, jobs: Sequence[PlannedJob], changes: dict[str, Any], progress: Progress
    ) -> list[PlannedJob]:
        if (state := self._resumed(changes)) is None:
            progress.say("The search has finished already. To search on, add budget_s=SECONDS.")
            return []
        # These have every shape of cluster that the search needs.
        folders = {each.folder for each in state.trials if not each.is_fresh}
        return [x.with_secrets() for x in planned_jobs(self.root) if x.blank.name in folders]

    def reopen(
        self, jobs: Sequence[PlannedJob], changes: dict[str, Any], progress: Progress
    ) -> None:
        state = self._resumed(changes)
        assert state is not None
        state.write(self.root.path)

    def standing(self) -> str:
        return TuningState.read(self.root.path).standing

    def is_finished(self, results: Sequence[Result]) -> bool:
        return TuningState.read(self.root.path).is_finished

    def read_results(self) -> tuple[Sequence[Result], Sequence[str]]:
        return list(self.tuning().results.values()), []

    def best(self, results: Sequence[Result]) -> Result | None:
        """The confirmed winner. A ranking of all launches would take a lucky trial for the best."""
        return self.tuning().best or super().best(results)

    def document(
        self, results: Sequence[Result], folder: Path, explained: Collection[str] = ()
    ) -> Document:
        return tuning_document(self.tuning(), self.root.path)

    def exit_status(self, results: Sequence[Result]) -> int:
        """A set-up that fails is only ruled out."""
        tuning = self.tuning()
        if tuning.state.is_finished:
            return JOB_FAILED if tuning.winner is None else OK
        return JOB_FAILED if tuning.space.base.cluster.wait else OK

    def tuning(self) -> Tuning:
        return Tuning.read(self.root.path)

    def _resumed(self, changes: dict[str, Any]) -> TuningState | None:
        """The state from which the search goes on. None if it has nothing left to do."""
        space, state = Space.read(self.root.path), TuningState.read(self.root.path)
        if other := changes.keys() - {"budget_s"}:
            raise ConfigError(
                f"A search chooses its own launches: replace {min(other)} by budget_s."
            )
        if space.predicted_for and changes:
            raise ConfigError("This search launches nothing, so more time cannot help it.")
        if not state.trials or (state.is_finished and not changes and state.ranking):
            return None
        for trial in state.trials:
            # Its cause may have been fixed since, and a longer budget may have room for it.
            if trial.failure in ("failed", "timeout", "cancelled") and state.is_finished:
                trial.failure = trial.error = None
        if changes:
            state.budget_s = state.spent_s + changes["budget_s"]
            state.best = state.start = state.unverified = state.no_lower_precision = None
            state.lower_precision = []
            state.comparisons = [
                x for x in state.comparisons if x.ratios
            ]  # the rest may finish now
        elif state.budget_s:
            state.budget_s = max(state.budget_s, state.spent_s + _LEAST_LEFT * state.budget_s)
        return replace(state, is_finished=False, fixed_set_up=None, fixes=[], fix_notes=[])
