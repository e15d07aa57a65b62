"""Planning `expbench predict`: a sweep's jobs, resolved for a hardware profile."""

import os
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from expbench.config.commands import split_command
from expbench.config.errors import ConfigError, Conflict
from expbench.config.hardware import Profile
from expbench.config.hydra.compose import Composed, Composer, own_hydra_state
from expbench.config.keys import parse_override, updated
from expbench.config.schema import Job
from expbench.config.sources import built_in_options
from expbench.config.validate import hardware_profile
from expbench.config.warnings import unused_setting
from expbench.hardware.devices import is_same_device
from expbench.launch.task import task_of
from expbench.prediction.allocator import ALLOCATOR_VARIABLES
from expbench.prediction.commands.jobs import Scripts
from expbench.prediction.events import Unmodelled
from expbench.prediction.resolve import resolve_for
from expbench.results.collection import load
from expbench.results.prediction import Prediction
from expbench.results.schema import Result
from expbench.results.units import counted
from expbench.sweep.fixes import Shortage
from expbench.sweep.tasks import check_job
from expbench.system.startup import collecting_rarely

# These keys affect only how a job is launched or measured, or a part of a step not modelled.
_NOT_PREDICTED = (
    *("repeats", "margin_pct", "budget_s", "verify", "profiler", "wandb", "env", "data", "hydra"),
    *("train.steps", "train.duration_s", "train.warmup", "train.sync", "train.manual_gc"),
    *("train.allreduce_input", "train.cudnn_benchmark", "train.cudnn_tf32", "compiler.dynamic"),
    "train.channels_last",
    *("parallelism.static_graph", "parallelism.find_unused_parameters", "cluster", "tune"),
    "script.patience_s",
)
_PREDICTED = tuple(
    f"cluster.{name}"
    for name in ("gpus_per_node", "ranks_per_node", "threads_per_rank", "peak_tflops")
) + tuple(f"env.{name}" for name in ALLOCATOR_VARIABLES)
_OF_SCRIPTS = ("env.", "cluster.startup_timeout_s")  # which act on the run without weights
_PREDICTOR = "expbench.prediction.predictor"


@dataclass
class Forecast:
    predictions: list[Prediction] = field(default_factory=list)
    anchors: list[Result] = field(default_factory=list)  # the measured jobs that scaled them


def predict(
    overrides: Iterable[str] | str = (), *, config_dir: str | os.PathLike[str] | None = None
) -> list[Prediction]:
    """Predicts one job, or a sweep if an override lists several values, and launches nothing.

    A user's command follows "--".
    Raises ConfigError for bad input. A job that cannot be predicted says why in its `error`.
    """
    words = shlex.split(overrides) if isinstance(overrides, str) else list(overrides)
    words, command = split_command(words)
    settings = [word for word in words if word not in ("-m", "--multirun")]
    with own_hydra_state(), collecting_rarely():
        folder = os.fspath(config_dir) if config_dir else None
        composer = Composer(config_dir=folder, command=command)
        return forecast(composed_jobs(composer, settings)).predictions


def composed_jobs(composer: Composer, overrides: Sequence[str]) -> list[Composed]:
    master = composer.master(overrides)
    if (grid := composer.expand(master)) is None:
        raise ConfigError("predict takes lists of values, and no sweeper: remove hydra/sweeper.")
    return [composer.job(master, each, number) for number, each in enumerate(grid)]


def forecast(jobs: Sequence[Composed]) -> Forecast:
    planned = list(map(_plan, jobs))
    _raise_if_all_skipped([blank for *_, blank in planned])
    folders = dict.fromkeys(job.predict.anchor for job, *_ in planned)
    anchors = {folder: _read_anchors(folder) for folder in folders}
    predictor = _predictor(*next(each[:2] for each in planned if each[2].status == "ok"))
    predictions = []
    for job, profile, blank in planned:
        if blank.status == "ok":
            try:
                scale = _anchor_scale(predictor, anchors[job.predict.anchor], job, profile, blank)
                blank = predictor.predict(job, profile, blank, scale)
            except Conflict as conflict:
                blank = replace(blank, status="skipped", error=str(conflict))
        predictions.append(blank)
    _raise_if_all_skipped(predictions)
    too_large = [
        (prediction, Shortage(job, profile, prediction.overrides))
        for prediction, (job, profile, _) in zip(predictions, planned, strict=True)
        if prediction.fits is False
    ]
    import_module("expbench.prediction.fixes.finding").add_fixes(predictor, too_large)
    return Forecast(predictions, [result for each in anchors.values() for result in each])


def _predictor(first: Job, profile: Profile) -> Any:
    """Importing torch takes seconds. It waits for valid jobs, and a script can run meanwhile."""
    scripts = Scripts()
    if not first.has_workload:
        with ThreadPoolExecutor(1) as pool, suppress(Unmodelled):  # that is raised again later
            pool.submit(import_module, _PREDICTOR)
            scripts.untouched(first, profile)
    return import_module(_PREDICTOR).Predictor(scripts)


def _plan(composed: Composed) -> tuple[Job, Profile, Prediction]:
    job, overrides = composed.job, dict(map(parse_override, composed.overrides))
    if not job.hardware:
        names = ", ".join(sorted(built_in_options("hardware")))
        raise ConfigError(
            f"predict needs hardware=NAME ({names}), or hardware.file=FILE from "
            "`expbench calibrate`."
        )
    if job.predict.price_per_gpu_hour and not job.predict.tokens:
        raise ConfigError("A cost needs the tokens to train on: set predict.tokens, as in 1e12.")
    profile = hardware_profile(job.hardware)
    blank = Prediction(
        overrides=overrides, status="ok", hardware=profile.name, model=job.model.label
    )
    try:
        if job.task not in ("train", "script") or job.revision:
            what = "Another revision" if job.revision else f"task={job.task}"
            raise Conflict(
                f"{what} cannot be predicted: predict needs a model that it can build here, as "
                "from model= or model.factory=, or a command."
            )
        if job.wants_largest_batch:
            raise Conflict("train.batch_size=max takes launches: list the sizes to predict.")
        if "hardware.gpus_per_node" in overrides and job.cluster.gpus_per_node:
            job = updated(job, {"cluster.gpus_per_node": profile.gpus_per_node})
        job, blank.warnings = resolve_for(job, profile)
        blank.world_size = job.processes
        blank.description = task_of(job).describe(job, counted(job.processes, "rank"))
        blank.warnings += _warnings(job, overrides)
    except Conflict as conflict:
        blank.status, blank.error = "skipped", str(conflict)
    return job, profile, blank


def _warnings(job: Job, overridden: Collection[str]) -> Iterator[str]:
    """Raises Conflict for a job that could not run."""
    ignored = [
        key
        for key in overridden
        if key not in (*_PREDICTED, "cluster")
        and (job.has_workload or not key.startswith(_OF_SCRIPTS))
        and any(f"{key}.".startswith(f"{x}.") for x in _NOT_PREDICTED)
    ]
    for warning in check_job(job, overridden):
        if not warning.message.startswith(("predict.", "cluster.", *ignored)):
            yield warning.message
    yield from (unused_setting(key, "on a prediction").message for key in ignored)


def _read_anchors(folder: str | None) -> list[Result]:
    if folder is None:
        return []
    results = load(Path(folder).expanduser())
    trained = [x for x in results if x.job.task in ("train", "script") and not x.job.revision]
    timed = [each for each in trained if each.status == "ok" and each.step_ms]
    if not timed:
        raise ConfigError(
            f"predict.anchor={folder} has no finished training job, without a revision."
        )
    return timed


def _anchor_scale(
    predictor: Any, anchors: Sequence[Result], job: Job, profile: Profile, blank: Prediction
) -> float | None:
    if not anchors:
        return None
    devices = {each.environment.device for each in anchors if each.environment}
    usable = [
        each
        for each in anchors
        if each.job.device == profile.device
        and is_same_device(profile.device_name, each.environment.device if each.environment else "")
    ]
    if not usable:
        raise Conflict(
            f"predict.anchor ran on {', '.join(sorted(devices))}, which is not "
            f"hardware={profile.name}: use the profile of that device, or calibrate it."
        )
    alike = [each for each in usable if each.job.model.label == job.model.label]
    # An anchor's command is run too, so it has to be the script that was asked for.
    if not alike and not (usable := [each for each in usable if each.job.has_workload]):
        raise Conflict(f"predict.anchor measured another script than {job.model.label}.")
    if not alike:
        label = usable[0].job.model.label
        blank.warnings.append(f"The anchor is a run of {label}, whose error may not be this job's.")
    measured = [(each.job, each.step_ms.mean) for each in alike or usable if each.step_ms]
    return predictor.anchor_scale(measured, profile)


def _raise_if_all_skipped(predictions: Sequence[Prediction]) -> None:
    if all(each.status == "skipped" for each in predictions):
        count = len(predictions)
        prefix = f"None of the {count} jobs can be predicted.\n" if count > 1 else ""
        raise ConfigError(f"{prefix}{predictions[0].error}")
