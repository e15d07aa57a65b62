"""Planning `expbench ab`: a sweep of two jobs, A and B, which take turns."""

from collections.abc import Sequence

from expbench.ab.kind import AbKind
from expbench.config.errors import ConfigError
from expbench.config.hydra.compose import Composer, sweep_directory
from expbench.config.keys import parse_override
from expbench.config.schema import Job
from expbench.launch.clusters.slurm.allocation import is_submitted
from expbench.results.manifest import RootDirectory
from expbench.sweep.command import Command, with_sweep_dir
from expbench.sweep.plan import EXTENSION_KEYS, Planner
from expbench.sweep.progress import Progress
from expbench.sweep.queue import plan_submissions

# Timing varies from launch to launch, so many short launches tell more than a few long ones.
_DURATION_S = 1


class AbCommand(Command):
    def __init__(
        self,
        composer: Composer,
        sides: Sequence[Sequence[str]],
        shared: Sequence[str],
        limit: float | None,
        progress: Progress,
    ) -> None:
        for key in (key for side in sides for key in _keys(side)):
            if key in EXTENSION_KEYS or key.startswith(("hydra.", "hydra/")):
                raise ConfigError(f"{key} holds for both sides: put it after A and B.")
        shared = with_sweep_dir(shared)
        gate = [] if limit is None else [f"--fail-slower={100 * limit:g}"]
        self._words = ["ab", *sides, *shared, *gate]
        self._sides = [_with_defaults(composer, _merged(shared, side), limit) for side in sides]
        super().__init__(composer, self._sides[0], progress)
        self._planner = Planner(is_paired=True)
        self.kind = AbKind(RootDirectory(sweep_directory(self._master)), limit=limit)

    def execute_pair(self) -> None:
        self._execute(self._run_pair)

    def _run_pair(self) -> None:
        pair = [
            self._plan(
                [each for each in side if not each.lstrip("+~").startswith("hydra")], n, name
            )
            for n, (name, side) in enumerate(zip("AB", self._sides, strict=True))
        ]
        self._check_pair()
        if not self._preflight("hydra.sweep.dir", takes_turns=True):
            self._claim("hydra.sweep.dir", self._words)
            self._run(pair)

    def _check_pair(self) -> None:
        jobs = self._jobs
        for planned in jobs:
            if error := planned.blank.error:
                raise ConfigError(f"{planned.blank.name} cannot run: {error.message}")
            if not planned.job.cluster.wait:
                raise ConfigError("ab waits for its answer: remove cluster.wait=false.")
        a, b = (planned.job for planned in jobs)
        if a.task != b.task:
            raise ConfigError(f"task={a.task} and task={b.task} have no time in common to compare.")
        is_queued = is_submitted(a), is_submitted(b)
        if any(is_queued) and not (all(is_queued) and len(plan_submissions(jobs, self.root)) == 1):
            raise ConfigError(
                "A and B must share one Slurm allocation: give both the same cluster, partition, "
                "limits and cluster.setup, without cluster.allocation=job. To compare two "
                "allocations, run each and use `expbench compare`."
            )


def _keys(overrides: Sequence[str]) -> set[str]:
    return {parse_override(override)[0] for override in overrides}


def _merged(shared: Sequence[str], own: Sequence[str]) -> list[str]:
    """A side's own override replaces a shared one."""
    return [*(each for each in shared if not _keys([each]) & _keys(own)), *own]


def _with_defaults(composer: Composer, overrides: list[str], limit: float | None) -> list[str]:
    """Adds the defaults of `ab`, for settings that the user has left alone."""
    master, usual = composer.master(overrides), Job()
    grid = composer.expand(master)
    if grid is None or len(grid) > 1:
        raise ConfigError("ab compares two set-ups: give each key one value, or sweep with -m.")
    defaults: dict[str, object] = {}
    if master.repeats == usual.repeats:
        defaults["repeats"] = "auto"
    if limit is not None and limit < usual.margin and master.margin_pct == usual.margin_pct:
        defaults["margin_pct"] = f"{100 * limit:g}"
    train = master.train
    is_stepped = master.task != "collectives"
    if is_stepped and not train.steps and train.duration_s == usual.train.duration_s:
        defaults["train.duration_s"] = _DURATION_S
    given = _keys(overrides)
    # Traced steps do not take turns, so their differences would be mostly noise.
    is_profiled = any(key.startswith(("profiler", "experiment")) for key in given)
    if is_stepped and not is_profiled:
        defaults["profiler"] = "none"
    return [*overrides, *(f"{key}={value}" for key, value in defaults.items() if key not in given)]
