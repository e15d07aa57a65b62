"""The tables of `expbench tune`: its set-ups against the start, and a script's changes."""

from collections.abc import Iterator

from expbench.report.document import Block, Details, Lines, PageOnly, Table, Text
from expbench.results.units import counted, figure, percent, size
from expbench.sweep.report.page import job_anchor
from expbench.tune import gains
from expbench.tune.files import START
from expbench.tune.outcome import Tuning

ROWS = 8  # in the terminal
_SEARCHED = (
    "The other rows are from the search's few launches, so one that looks faster than the best may "
    "have been lucky."
)


def tables(tuning: Tuning) -> Iterator[Block]:
    if tuning.space.predicted_for:
        yield _predicted(tuning)
        return
    if tuning.space.grows:  # the terminal has room only for the changes
        yield from (PageOnly(lambda: _measured(tuning)), _changes(tuning))
    else:
        yield from _measured(tuning)
    if labels := [tuning.space.candidates[n].label for n in tuning.untried]:
        title = f"{counted(len(labels), 'set-up')} not tried"
        yield Details("not-tried", title, [], [Lines(["\n".join(labels)], "code")])


def _changes(tuning: Tuning) -> Table:
    winner = tuning.space.candidates[tuning.winner or START].settings.items()
    rows = [
        [
            x.label,
            f"{x.ratio:.2f}x",
            str(x.pairs),
            percent(x.share or 0) if x.overrides.items() <= winner else "left out",
        ]
        for x in gains.shares(tuning)
    ]
    return Table("changes", ["change"], ["its own gain", "pairs", "share of the gain"], rows)


def _names(tuning: Tuning) -> dict[int, str]:
    """Of the winner and the runners-up, in order."""
    ranking = [] if tuning.winner is None else [tuning.winner, *tuning.runners_up]
    labels = {n: tuning.space.candidates[n].label for n in ranking}
    return {n: f"{label} (the start)" if n == START else label for n, label in labels.items()}


def _minor_rows(candidates: list[int]) -> set[int]:
    return {index for index, n in enumerate(candidates) if index >= ROWS and n != START}


def _measured(tuning: Tuning) -> Iterator[Block]:
    names = _names(tuning)
    standings = {n: tuning.standings[n] for n in names if n in tuning.standings}
    has_gains = any(each.gain for each in standings.values())
    rows: list[list[str | Text]] = [
        [
            *(Text(x.result.name, anchor=job_anchor(x.result)), names[n]),
            f"{len(x.result.launches)} fresh" if x.is_fresh else str(len(x.result.launches)),
            f"{x.gain:.2f}x" if x.gain else figure(tuning.rate(x.result)),
            size(x.result.memory.peak_bytes),
        ]
        for n, x in standings.items()
    ]
    columns = ["launches", "over start" if has_gains else f"{tuning.unit}s/s", "peak memory"]
    minor = _minor_rows(list(standings))
    yield Table("set-ups", ["job", "set-up"], columns, rows, minor, True, name_column="set-up")
    speeds = [x.gain or tuning.rate(x.result) for x in standings.values()]
    if tuning.fresh and max(speeds) > speeds[0]:
        yield Lines([_SEARCHED], "quiet")


def _predicted(tuning: Tuning) -> Table:
    names, candidates = _names(tuning), tuning.space.candidates
    predictions = {n: prediction for n in names if (prediction := candidates[n].prediction)}
    unit = "tokens/s" if any(each.tokens_per_s for each in predictions.values()) else "samples/s"
    rows = [
        [names[n], figure(x.step_ms), figure(x.speed), size(x.peak_bytes)]
        for n, x in predictions.items()
    ]
    columns, minor = ["predicted ms", unit, "peak memory"], _minor_rows(list(predictions))
    return Table("set-ups", ["set-up"], columns, rows, minor, True, name_column="set-up")
