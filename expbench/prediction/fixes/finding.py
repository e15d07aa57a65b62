"""Running the search for each job that does not fit, and the notes that go with its answer."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from expbench.prediction.fixes.limit import MemoryLimit
from expbench.prediction.fixes.options import (
    MICROBATCHES,
    OFFLOAD,
    ModelOptions,
)
from expbench.prediction.fixes.script_options import ScriptOptions
from expbench.prediction.fixes.search import (
    Options,
    Search,
    Trial,
    needs_other_machines,
    predict_least,
)
from expbench.prediction.predictor import Predictor
from expbench.prediction.traits import couples_samples, traits_of
from expbench.results.prediction import Prediction, Traits
from expbench.sweep.fixes import MAX_JOBS, NOT_SEARCHED, Fixes, Shortage

_KEPT_SHARE = 5 / 6  # the last part of predict.fixes_s is only for jobs without a good fix
_EXPENSIVE = 1.5  # above this ratio of GPU hours, a larger global batch is worth a note
_MAX_BYTES_TO_RUN = 2**30  # of activations, for checking the loss on this machine
_OUT_OF_TIME = "The search stopped early, so it may have missed a change: raise predict.fixes_s."


def add_fixes(predictor: Predictor, jobs: Sequence[tuple[Prediction, Shortage]]) -> None:
    """Fills in the predictions of jobs that do not fit, starting with those that nearly do."""
    started = time.monotonic()
    order = sorted(jobs, key=lambda x: (x[0].needed_bytes or 0) / (x[0].capacity_bytes or 1))
    for number, (prediction, shortage) in enumerate(order):
        if not (seconds := shortage.job.predict.fixes_s):
            continue
        left_s = started + seconds - time.monotonic()
        if number < MAX_JOBS and left_s > 0:
            prediction.fixes, prediction.fix_notes = find_fixes(predictor, shortage, left_s)
        else:
            prediction.fix_notes = [NOT_SEARCHED]


def find_fixes(predictor: Predictor, shortage: Shortage, seconds: float) -> Fixes:
    """`seconds` is what is left of predict.fixes_s."""
    deadline = time.monotonic() + seconds
    base = predict_least(predictor, shortage.job, shortage.profile)
    if base.error:
        return [], [f"No changes were predicted. {base.error}"]
    limit = MemoryLimit.of(shortage, base)
    if not limit.is_explained:
        return [], limit.notes
    if limit.needed(base) <= limit.safe_bytes and not shortage.allocator_overrides:
        return [], ["No changes were predicted, since the step itself is predicted to fit."]

    options_for: Callable[[Shortage], Options]
    if shortage.job.has_workload:
        traits, notes = _traits(shortage, base)
        options_for = partial(ModelOptions, traits=traits)
    else:
        found, notes = predictor.scripts.untouched(shortage.job, shortage.profile), []
        options_for = partial(ScriptOptions, found=found, base=base)
    search = Search(predictor, options := options_for(shortage), limit, base)
    trials = search.run(deadline - shortage.job.predict.fixes_s * _KEPT_SHARE, deadline)
    fixes = [search.remedy(trial) for trial in trials]
    if isinstance(options, ScriptOptions):
        notes += options.notes(any(MICROBATCHES in trial.levels for trial in trials))
    notes += [*limit.notes, *_cautions(shortage, trials)]

    is_poor = not fixes or not fixes[0].fits or fixes[0].cost_ratio > _EXPENSIVE
    if is_poor and not search.is_cut_short and not shortage.batch_may_grow:
        options = options_for(replace(shortage, batch_may_grow=True))
        if larger := Search(predictor, options, limit, base).on_fewest_ranks(deadline):
            notes.append(f"If the global batch may grow, this fits: {' '.join(larger)}")
    if search.is_cut_short:
        notes.append(_OUT_OF_TIME)
    elif not fixes:
        notes.append("No change that keeps the training the same would save memory.")
    return fixes, notes


def _traits(shortage: Shortage, base: Prediction) -> tuple[Traits, list[str]]:
    """With a note, if microbatches would or might change the training."""
    job = shortage.job
    traits = traits_of(job)
    if job.microbatch_size == 1 or traits.has_own_step:
        return traits, []
    couples: bool | None = traits.mixes_samples
    if not (couples or job.model.is_ours or job.model.library):  # those declare it
        activations = (base.peak_by_category or {}).get("activations", 0)
        is_small = activations * min(1, 4 / job.microbatch_size) < _MAX_BYTES_TO_RUN
        try:
            couples = couples_samples(job) if is_small else None
        except Exception:  # a user's model may do anything
            couples = None
    if couples is None:
        return traits, [
            "Smaller microbatches train the same unless the loss compares samples, as a "
            "contrastive one does. That could not be checked for this model."
        ]
    if traits.experts and not couples:
        return traits, [
            "A loss that balances experts is computed for each microbatch, so smaller ones change "
            "it a little."
        ]
    if couples:
        return replace(traits, mixes_samples=True), [
            "Smaller microbatches are left out: the model's BatchNorm or loss compares samples, so "
            "they would change the training."
        ]
    return traits, []


def _cautions(shortage: Shortage, trials: Sequence[Trial]) -> Iterator[str]:
    if any(needs_other_machines(shortage, trial) for trial in trials):
        yield "More ranks need memory of their own, and so another machine than this one."
    if any(OFFLOAD in trial.levels for trial in trials):
        yield "parallelism.offload needs host memory for the weights, gradients and optimizer."
    if trials and shortage.allocator_overrides:
        yield (
            "The variable makes malloc give large blocks back. Without it, fragmentation can take "
            "more memory than the tensors do. It slows a step, which these times leave out."
        )
    if trials and shortage.profile.is_cpu and not shortage.profile.is_calibrated:
        yield "The times are for a typical CPU, and only show which changes cost more than others."
