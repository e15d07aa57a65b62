"""The answer of `expbench tune`: the winner, the runners-up, and what was ruled out."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, get_args

from expbench.compare.estimator import Ratio
from expbench.export.settings import is_exportable
from expbench.report.document import Answer, Charts, Document, Lines, PageOnly, TextOnly
from expbench.report.fixes import fixes_block
from expbench.results.schema import Result
from expbench.results.units import counted, figure, shown_path, size
from expbench.results.warnings import NOISE
from expbench.sweep.report.document import sweep_document, where_results_are
from expbench.sweep.report.wording import describe_verification
from expbench.tune import gains
from expbench.tune.chart import speed_against_memory
from expbench.tune.comparable import loss_couples_samples
from expbench.tune.files import START, TOO_LARGE, Exclusion, Space, TuningState
from expbench.tune.outcome import Tuning
from expbench.tune.tables import ROWS, tables

_CAUSES = 3
_HEADROOM = 1.02  # launches of one job differ a little in their peak
_REASONS: dict[Exclusion, str] = {
    "conflict": "cannot run",
    "failed": "failed",
    "mismatch": "did not train like one plain process",
    "like_mismatch": "had the settings of one that trained wrongly",
    "oom": "ran out of memory",
    "over_limit": "took more than tune.memory_gib",
    "no_peak": "ended before its peak memory was measured",
    "needs_more": "would need at least the memory of one that did not fit",
    "predicted_too_large": "would clearly not fit, by prediction",
    "too_long": "took too long for the budget",
    "unpredicted": "could not be predicted",
    "other_model": "built another model, or gave it samples of another shape",
    "unknown_work": "did work that could not be counted; state it with script.samples_per_step",
    "other_loss": "would change the loss, which depends on the samples that share a microbatch",
}


def introduction(space: Space, state: TuningState) -> Iterator[str]:
    valid = [each for each in space.candidates if not each.conflict]
    keys = ", ".join(space.candidates[START].settings) or "nothing"
    limit = f", for up to {state.budget_s:g} s" if state.budget_s else ""
    if space.grows:
        yield f"Tuning {space.base.model.name}{limit}"
        yield "  It is diagnosed first, and then tried with the changes that could help."
    else:
        yield f"Tuning {counted(len(valid), 'set-up')}{'' if space.predicted_for else limit}"
        yield f"  They differ in {keys}."
        yield f"  The start is {space.candidates[START].label}."
    yield from _gaps(space)
    shared = set.intersection(*(set(each.warnings) for each in valid))
    yield from (f"warning: {each.message}" for each in valid[0].warnings if each in shared)


def best_so_far(tuning: Tuning) -> str:
    state, best = tuning.state, tuning.best
    spent = f"{state.spent_s:.0f}" + (f" of {state.budget_s:g}" if state.budget_s else "")
    tried = {each.candidate for each in state.trials if each.seconds}
    start = f"After {spent} s and {counted(len(tried), 'set-up')}"
    if best is None or tuning.winner is None:
        return f"{start}, none is known to fit."
    label = tuning.space.candidates[tuning.winner].label
    return f"{start}, the best is job {best.name} ({label}), at {_speed(tuning, best)}."


def tuning_document(tuning: Tuning, folder: Path) -> Document:
    # The jobs are not ranked again, since that would take a lucky trial for the best.
    jobs = sweep_document(list(tuning.results.values()), folder, with_ranking=False)
    body = (
        Charts(partial(speed_against_memory, tuning)),
        *tables(tuning),
        Lines([*_ruled_out(tuning), *_cautions(tuning)]),
        PageOnly(lambda: [*jobs.summary, *jobs.body]),
        TextOnly(lambda: [Lines([*_next_step(tuning, folder), where_results_are(folder)])]),
    )
    summary = Answer([*_conclusions(tuning), *_coverage(tuning)]), _fixes(tuning)
    title = f"Tuning {tuning.space.base.model.label}"
    return Document(body, summary, title=title, subtitle=jobs.subtitle)


def _fixes(tuning: Tuning) -> Lines:
    state, heading = tuning.state, []
    if state.fixes and state.fixed_set_up is not None:
        heading = [f"For {tuning.space.candidates[state.fixed_set_up].command}"]
    return fixes_block(state.fixes, state.fix_notes, heading)


def _next_step(tuning: Tuning, folder: Path) -> Iterator[str]:
    folder = Path(shown_path(folder))
    if not tuning.state.is_finished:
        where = shlex.quote(str(folder))
        yield f"Not finished: see `expbench status {where}`, or `expbench resume {where}`."
    elif (best := tuning.best) and not best.job.has_workload:
        applied = {each.key for each in best.changes if each.state == "applied"}
        if applied and "parallelism" not in applied:
            export = f"expbench export {shlex.quote(str(folder / best.name))}"
            yield f"To use it: {export} --output speedups.py"
    elif best:
        fastest_first = [best, *filter(None, map(tuning.measured.get, tuning.runners_up))]
        if found := next((each for each in fastest_first if is_exportable(each.job)), None):
            what = f"It cannot be exported. Job {found.name} is the fastest that can"
            export = f"expbench export {shlex.quote(str(folder / found.name))}"
            yield f"{'As a script' if found is best else what}: {export} --output train_fast.py"


def as_json(tuning: Tuning, folder: Path) -> dict[str, Any]:
    space, state, measured = tuning.space, tuning.state, tuning.measured

    def set_up(index: int, result: Result | None) -> dict[str, Any]:
        source = result or space.candidates[index]
        found = {"overrides": source.overrides, "command": source.command, "folder": None}
        if result and result.step_ms:
            figures = {"step_ms": result.step_ms.mean, "peak_bytes": result.memory.peak_bytes}
            return found | figures | {"folder": str(folder / result.name)}
        prediction = space.candidates[index].prediction if space.predicted_for else None
        return found | {key: getattr(prediction, key, None) for key in ("step_ms", "peak_bytes")}

    def ratio(gain: Ratio | None) -> dict[str, Any] | None:
        if gain is None:
            return None
        return {"ratio": gain.value, "interval": gain.interval, "pairs": gain.launches}

    winner, best, lower = tuning.winner, tuning.best, None
    if found := tuning.lower_precision:
        effect = gains.loss_effect(found[1], found[0])
        lower = set_up(START, found[0])
        lower |= {"gain_over_best": ratio(found[2]), "loss_difference": effect and asdict(effect)}
    return {
        "best": None if winner is None else set_up(winner, best),
        "best_lower_precision": lower,
        "gain": ratio(tuning.gain),
        "changes": list(map(asdict, gains.shares(tuning))),
        "compile_payback_steps": gains.compile_payback_steps(tuning),
        "verified": bool(best and best.verification and best.verification.passed),
        "fixes": state.fixes,
        "fix_notes": state.fix_notes,
        "predicted_for": space.predicted_for,
        "finished": state.is_finished,
        "candidates": sum(not each.conflict for each in space.candidates),
        "measured": len(measured),
        "untried": 0 if space.predicted_for else len(tuning.untried),
        "spent_s": state.spent_s,
        "runners_up": [set_up(n, measured.get(n)) for n in tuning.runners_up[:ROWS]],
        "ruled_out": [
            set_up(n, measured.get(n)) | {"reason": reason, "error": _cause(tuning, n)}
            for n, reason in state.excluded.items()
        ],
        "folder": str(folder),
    }


def _coverage(tuning: Tuning) -> Iterator[str]:
    space, state = tuning.space, tuning.state
    valid = sum(not each.conflict for each in space.candidates)
    if space.predicted_for:
        predicted = sum(each.prediction is not None for each in space.candidates)
        yield (
            f"This cluster is not hardware={space.predicted_for}, so nothing was run: "
            f"{counted(predicted, 'set-up')} ranked by prediction alone."
        )
        if 0 < predicted < valid:
            yield f"  They are the most promising of {valid:,}: for more, raise budget_s."
    elif space.grows:
        yield f"Measured {counted(len(tuning.measured), 'set-up')} in {state.spent_s:.0f} s."
    else:
        yield f"Measured {len(tuning.measured)} of {valid:,} set-ups in {state.spent_s:.0f} s."
        untried = len(tuning.untried)
        if ruled_out := valid - len(tuning.measured) - untried:
            yield f"  Ruled out without being timed: {ruled_out:,}."
        if untried:
            yield f"  Not tried, since others were more promising: {untried:,}."


def _conclusions(tuning: Tuning) -> Iterator[str]:
    space, winner = tuning.space, tuning.winner
    if winner is None:
        if tuning.state.is_finished:
            yield from _no_winner(tuning)
    elif space.predicted_for:
        yield from _predicted_winner(space, winner)
    else:
        yield from _measured_winner(tuning, winner)


def _ruled_out(tuning: Tuning) -> Iterator[str]:
    groups: dict[tuple[Exclusion, str | None], list[int]] = defaultdict(list)
    for index, reason in tuning.state.excluded.items():
        groups[reason, _cause(tuning, index)].append(index)
    for kind in get_args(Exclusion):
        own = [(cause, found) for (reason, cause), found in groups.items() if reason == kind]
        for cause, found in own[:_CAUSES]:
            label = tuning.space.candidates[found[0]].label
            example = f"such as {label}" if len(found) > 1 else label
            what = f"{counted(len(found), 'set-up')} that {_reason(tuning, kind)}"
            line = f"Ruled out: {what} ({example})."
            yield f"{line} {cause}" if cause else line
        if rest := sum(len(found) for _, found in own[_CAUSES:]):
            yield f"Ruled out: {rest} more that {_REASONS[kind]}. --json lists them."


def _reason(tuning: Tuning, kind: Exclusion) -> str:
    if kind == "mismatch" and not tuning.space.base.has_workload:
        return "did not train like the untouched script"
    return _REASONS[kind]


def _cautions(tuning: Tuning) -> Iterator[str]:
    yield from _gaps(tuning.space)
    if untried := tuning.state.untried:
        yield f"There was no time to try {', '.join(untried)}. {_more_time(tuning.space)}"
    if tuning.winner is None:
        return
    yield from _about_the_loss(tuning)
    if (best := tuning.best) is None:
        if prediction := tuning.space.candidates[tuning.winner].prediction:
            yield from (f"warning: {each}" for each in prediction.warnings)
        return
    for warning, kind in zip(best.warnings, best.warning_kinds, strict=True):
        if kind not in NOISE:  # the interval already shows noise
            yield f"warning (job {best.name}): {warning}"


def _about_the_loss(tuning: Tuning) -> Iterator[str]:
    if tuning.winner not in tuning.space.other_microbatch_sizes:
        return
    lead = "warning: The winner's microbatches have another size than the start's"
    is_coupled = loss_couples_samples(tuning.space, tuning.results.values())
    if is_coupled:
        yield f"{lead}, and the loss depends on that, so it trains another objective."
    elif is_coupled is None:
        yield f"{lead}. Whether the loss depends on that, as a contrastive one does, is unknown."


def _gaps(space: Space) -> Iterator[str]:
    if space.unplanned:
        yield (
            f"warning: The budget had no time to plan up to {space.unplanned:,} more set-ups. To "
            "include them, start again with a larger budget_s, or with more keys fixed."
        )
    if space.is_model_unknown:
        yield (
            "warning: The model could not be inspected before its launch, so checkpointing and "
            "loader workers are not varied, and a BatchNorm may see another number of samples. "
            "List the values to try, or raise budget_s if it is slow to build."
        )


def _measured_winner(tuning: Tuning, winner: int) -> Iterator[str]:
    best, state = tuning.best, tuning.state
    if best is None:
        return
    peak = f" and {size(best.memory.peak_bytes)}" if best.memory.peak_bytes else ""
    title = "Best" if state.is_finished else "Best so far"
    label = tuning.space.candidates[winner].label
    yield f"{title}: job {best.name} ({label}), at {_speed(tuning, best)}{peak}."
    if tuning.fresh:
        yield f"  That is from {counted(len(best.launches), 'fresh launch')}, after it was chosen."
    else:
        yield "  That is from the launches that chose it, so it may flatter it."
    yield f"  {_gain(tuning)}"
    if best.verification:
        reference = "one plain process" if best.job.has_workload else "the untouched script"
        yield f"  Against {reference}: {describe_verification(best)}"
    elif state.unverified and not (tuning.space.grows and winner == START):
        yield f"  It was not verified: {state.unverified}."
    yield from gains.describe_compiling(tuning)
    yield f"  To run it again: {best.command}"
    yield from gains.describe_lower_precision(tuning)


def _gain(tuning: Tuning) -> str:
    if tuning.winner == START:
        if len(tuning.measured) == 1 and _undecided(tuning) > 1:
            return f"It is the starting set-up, and no other was timed. {_more_time(tuning.space)}"
        return "It is the starting set-up: none was found to be faster."
    if (gain := tuning.gain) is None:
        if reason := tuning.state.excluded.get(START):
            return f"No gain can be given: the starting set-up is one that {_REASONS[reason]}."
        return "It has not been timed afresh beside the starting set-up."
    text = f"It is {gain.value:.2f}x as fast as the starting set-up"
    if gain.interval is None:
        return f"{text}; with one launch there is no interval."
    low, high = gain.interval
    doubt = ", so the gain is not proven" if low <= 1 else ""
    return f"{text}; the 95% interval is {low:.2f}x to {high:,.2f}x{doubt}."


def _predicted_winner(space: Space, winner: int) -> Iterator[str]:
    candidate, start = space.candidates[winner], space.candidates[START].prediction
    prediction = candidate.prediction
    assert prediction and prediction.step_ms_range
    low, high = map(figure, prediction.step_ms_range)
    step_time = f"{figure(prediction.step_ms)} ms ({low} to {high})"
    yield f"Predicted best: {candidate.label}, at {step_time}."
    if start and start.speed and winner != START:
        does_not_fit = "" if start.fits else ", which does not fit"
        ratio = prediction.speed / start.speed
        yield f"  It is predicted {ratio:.2f}x as fast as the starting set-up{does_not_fit}."
    yield f"  To measure it there: {candidate.command}"


def _no_winner(tuning: Tuning) -> Iterator[str]:
    space, excluded = tuning.space, tuning.state.excluded
    large = [n for n, reason in excluded.items() if reason in TOO_LARGE]
    undecided = _undecided(tuning)
    more_time = f" {_more_time(space)}" if undecided else ""
    if "unknown_work" in excluded.values():
        yield "No set-up is named, since their work cannot be compared."
        return
    if not large:
        yield f"No set-up could be {'predicted' if space.predicted_for else 'measured'}.{more_time}"
        return
    timed = {n: result for n, result in tuning.measured.items() if n in large}
    measured = {n: peak for n, x in timed.items() if (peak := x.memory.peak_bytes)}
    peaks = measured or {n: peak for n in large if (peak := space.candidates[n].predicted_bytes)}
    if undecided:
        yield f"No set-up was found to fit, but {undecided:,} more may.{more_time}"
    else:
        yield "No set-up fits."
    if peaks:
        closest = min(peaks, key=peaks.__getitem__)
        how = "took" if measured else "is predicted to take"
        label = space.candidates[closest].label
        yield f"  The closest is {label}, which {how} {size(peaks[closest])}."
        if space.memory_gib and peaks[closest] > space.memory_gib * 2**30:
            yield f"  It would fit in tune.memory_gib={_HEADROOM * peaks[closest] / 2**30:.3g}."
    if not peaks and not tuning.state.fixes:
        yield "  Each that was tried ran out of memory: try more ranks, or a smaller batch."


def _undecided(tuning: Tuning) -> int:
    """How many set-ups are not ruled out, or only for lack of time."""
    out = sum(reason != "too_long" for reason in tuning.state.excluded.values())
    return len(tuning.space.candidates) + tuning.space.unplanned - out


def _more_time(space: Space) -> str:
    if space.predicted_for:
        return "Raise budget_s."
    return "Give it more time with `expbench resume DIR budget_s=SECONDS`."


def _cause(tuning: Tuning, index: int) -> str | None:
    candidate, reason = tuning.space.candidates[index], tuning.state.excluded[index]
    if reason == "unpredicted" and candidate.prediction:
        return candidate.prediction.error
    errors = (each.error for each in reversed(tuning.state.trials) if each.candidate == index)
    text = candidate.conflict or next(filter(None, errors), None)
    return text.partition("\n")[0] if text and reason not in ("oom", "too_long") else None


def _speed(tuning: Tuning, result: Result) -> str:
    return f"{figure(tuning.rate(result))} {tuning.unit}s/s"
