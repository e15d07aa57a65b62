"""The interface of a meter."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from expbench.launch.context import RankContext
from expbench.measure.step import Step, Steps
from expbench.results.records import RankRecord
from expbench.results.warnings import not_measured

if TYPE_CHECKING:
    from expbench.models.workload import Workload

Measured = TypeVar("Measured", bound=Step)  # the kind of step that a meter can watch


class Meter(Generic[Measured]):
    """Measures one rank in one launch. Hooks run in the order below, never inside a timed step."""

    profiles: str | None = None  # what its `profile` measures, for a warning if that is missing

    def __init__(self, context: RankContext) -> None:
        self.context, self.job, self.device = context, context.job, context.device

    @classmethod
    def is_wanted(cls, context: RankContext) -> bool:
        """A meter that runs steps or collectives must give the same answer on every rank."""
        return True

    def before_parallelism(self, workload: "Workload") -> None:
        """The model is still as its builder made it, possibly on the meta device."""

    def before_warm_up(self, step: Measured) -> None:
        """The model is sharded and on its device."""

    def before_timed_steps(self) -> None:
        """Called between two barriers. It must not communicate."""

    def after_timed_steps(self, step: Measured, record: RankRecord) -> None:
        """Called between two barriers. It must not communicate."""

    def profile(self, step: Measured, record: RankRecord) -> Steps[None] | None:
        """Called in a job's first launch only. It may run further steps, and slow them down.

        To work on a script too, it yields for each of those steps instead of calling `step`.
        """
        return None

    def on_failure(self, error: Exception) -> None:
        """Called instead of the remaining hooks. There may be no memory left."""

    @contextmanager
    def warn_on_error(self, record: RankRecord, missing: str, fix: str = "") -> Iterator[None]:
        """Turns an optional measurement's error into a warning, so that the rest go on."""
        try:
            yield
        except Exception as error:
            reason = self.context.services.mask(f"{type(error).__name__}: {error}")
            record.warnings.append(not_measured(missing, reason, fix))


@contextmanager
def watching(context: RankContext, kinds: Iterable[type[Meter[Any]]]) -> Iterator[list[Meter[Any]]]:
    """Makes the meters that a launch wants, and tells them if it fails."""
    meters = [kind(context) for kind in kinds if kind.is_wanted(context)]
    try:
        yield meters
    except Exception as error:
        for meter in meters:
            meter.on_failure(error)
        raise
