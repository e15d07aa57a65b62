"""The folder of `expbench ab`, its launch policy and its report."""

from collections.abc import Collection, Sequence
from pathlib import Path

from expbench.ab.report import ab_document, compare_sides
from expbench.compare.questions import Question, ab_questions
from expbench.report.document import Document
from expbench.results.schema import Result
from expbench.sweep.history import JobHistory
from expbench.sweep.kind import Kind
from expbench.sweep.plan import PlannedJob
from expbench.sweep.policy import Policy, Report, UntilSettled
from expbench.sweep.progress import Progress


class AbKind(Kind):
    """Its one option is `limit`: the value of --fail-slower as a fraction, or None."""

    name = "ab"

    def policy(self, jobs: Sequence[PlannedJob], progress: Progress) -> Policy:
        return AbUntilSettled(self.options["limit"], progress.unsettled)

    def ordered(self, results: Sequence[Result]) -> Sequence[Result]:
        return results

    def document(
        self, results: Sequence[Result], folder: Path, explained: Collection[str] = ()
    ) -> Document:
        return ab_document(
            results, compare_sides(results, self.options["limit"]), folder, explained
        )


class AbUntilSettled(UntilSettled):
    """The one question is how B compares with A, whatever work each does."""

    takes_turns = True

    def __init__(self, limit: float | None, report: Report) -> None:
        super().__init__(report)
        self._limit = limit

    def _questions(self, jobs: Sequence[JobHistory]) -> list[Question]:
        if len(jobs) < 2 or any(history.result.has_failed for history in jobs):
            return []
        return ab_questions(jobs[0].result, jobs[1].result, self._limit)
