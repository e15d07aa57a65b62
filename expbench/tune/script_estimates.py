"""Tuning a script for hardware that is not here: its changes are predicted, and none is run."""

from collections.abc import Callable, Iterable, Sequence
from itertools import product

from expbench.config.errors import ConfigError
from expbench.config.hardware import Profile
from expbench.config.keys import parse_override
from expbench.config.schema import Job
from expbench.launch.clusters.probe import OpenProbe
from expbench.results.prediction import Prediction
from expbench.sweep.capacity import usable_bytes
from expbench.sweep.progress import Progress
from expbench.tune.estimates import Estimator
from expbench.tune.files import Space

# None changes the numerics. The first two cost neither time nor memory, so they are not varied.
_FUSED, _VIEWS = "train.fused_optimizer=true", "parallelism.bucket_views=true"
_WHOLE = "compiler=inductor"
_CHOICES = (
    (_WHOLE, f"{_WHOLE} compiler.scope=blocks"),
    tuple(f"parallelism.checkpointing={value}" for value in ("off", "selective", "all")),
    ("parallelism=zero1", "parallelism=fsdp"),
)
_OUT_OF_TIME = (
    "The script's changes were not all predicted. That takes about five of its runs without "
    "weights, and torch in expbench's own environment: raise budget_s, or leave it out."
)


class ScriptEstimator(Estimator):
    def __init__(self, job: Job, deadline: float) -> None:
        super().__init__(job, deadline)
        if not job.revision:
            self._probe = OpenProbe(job, "expbench.prediction.probe", deadline)

    def set_ups(
        self,
        given: Sequence[str],
        job_of: Callable[[Sequence[str]], Job],
        profile: Profile,
    ) -> list[list[str]]:
        """The script as it is, and each combination of the changes that act on it."""
        taken = job_of(given).script.changes

        def words(changes: Iterable[str]) -> list[str]:
            return [*given, *(word for change in changes for word in change.split())]

        def predict(changes: Sequence[str]) -> Prediction:
            if (found := self.prediction(job_of(words(changes)), profile)) is None:
                raise ConfigError(_OUT_OF_TIME)
            return found

        def acts(change: str, on: Sequence[str]) -> bool:
            if parse_override(change.split()[0])[0] in taken:
                return False
            before, after = predict(on), predict([*on, change])
            if after.status != "ok":
                return False
            return (before.step_ms, before.peak_bytes) != (after.step_ms, after.peak_bytes)

        if error := predict([]).error:
            raise ConfigError(f"The script cannot be predicted. {error}")
        base = [_FUSED] if acts(_FUSED, []) else []
        views = [_VIEWS] if acts(_VIEWS, base) else []
        choices = [[None, *(x for x in values if acts(x, base))] for values in _CHOICES]
        found = [list(given)]
        for chosen in product(*choices):
            own = [] if "parallelism=fsdp" in chosen else views
            if predict(changes := [*base, *own, *filter(None, chosen)]).status == "ok":
                found.append(words(changes))
        return found

    def predict_all(
        self, space: Space, jobs: Sequence[Job], profile: Profile, until: float, progress: Progress
    ) -> None:
        space.capacity_bytes = usable_bytes(profile.device, profile.memory_gib * 2**30)
        if not space.predicted_for:  # the launches will tell
            return
        pairs = list(zip(space.candidates, jobs, strict=True))
        for candidate, job in progress.counting("Predicting", pairs, "set-ups"):
            if not candidate.conflict:
                candidate.prediction = self.prediction(job, profile)
