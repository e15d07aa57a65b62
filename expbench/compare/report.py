"""The document of a comparison between two runs or sweeps."""

from collections import defaultdict
from collections.abc import Iterator

from expbench.compare.comparison import Comparison, Pair
from expbench.config.keys import spell
from expbench.config.schema import MAX_LAUNCHES
from expbench.report.document import Answer, Document, Lines, Table

_COMMIT_DIGITS = 12


def comparison_document(comparison: Comparison) -> Document:
    columns = ["B's time / A's", "95% interval", "for one"]
    table = Table("pairs", ["pair", "verdict"], columns, list(map(_row, comparison.pairs)))
    table.name_column = "pair"
    lines = [_sentence(pair) for pair in comparison.pairs if pair.ratio and len(table.rows) == 1]
    summary = [Answer(lines)] if (lines := [*lines, *comparison.warnings]) else []
    return Document([table, Lines(list(_notes(comparison)))], summary)


def _sentence(pair: Pair) -> str:
    assert pair.ratio is not None
    verdict = {"same": "B is as fast as A", "inconclusive": "It is not settled which is faster"}
    change = f"{abs(pair.ratio - 1):.1%} {'more' if pair.ratio > 1 else 'less'} time"
    lead = verdict.get(pair.verdict, f"B is {pair.verdict}")
    return f"{lead}: B takes {change}" + (f" for a {pair.unit}." if pair.unit else ".")


def _row(pair: Pair) -> list[str]:
    ratio = "" if pair.ratio is None else f"{pair.ratio:.3f}"
    interval = "{:.3f} to {:.3f}".format(*pair.ci95) if pair.ci95 else ""
    return [pair.name or f"{pair.a} and {pair.b}", pair.verdict, ratio, interval, pair.unit or ""]


def _notes(comparison: Comparison) -> Iterator[str]:
    pairs = comparison.pairs
    about: dict[str, list[str]] = defaultdict(list)
    for pair in pairs:
        for note in _pair_notes(pair):
            about[note].append(pair.name)
    for note, names in about.items():
        yield note if len(names) == len(pairs) else f"{'; '.join(names)}: {note}"
    for side, names in (("A", comparison.only_in_a), ("B", comparison.only_in_b)):
        if names:
            yield f"Only in {side}: {'; '.join(names)}"
    if any(pair.verdict == "same" for pair in pairs):
        yield f"Same means within ±{100 * comparison.margin:g}%."
    if (intervals := sum(pair.ci95 is not None for pair in pairs)) > 1:
        yield f"The {intervals} intervals hold jointly."


def _pair_notes(pair: Pair) -> Iterator[str]:
    for kind, differences in (("Config", pair.config), ("Environment", pair.environment)):
        for key, (a, b) in differences.items():
            if key in ("revision", "git_commit"):
                a, b = (each and each[:_COMMIT_DIGITS] for each in (a, b))
            if key != "git_commit" or "revision" not in pair.config:
                yield f"{kind}: {key} is {spell(a)} in A and {spell(b)} in B."
    if pair.statuses != ("ok", "ok"):
        yield "There are no times to compare: A is {} and B is {}.".format(*pair.statuses)
    elif pair.launches_needed:
        lead = "About" if pair.ci95 else "At least"
        yield (
            f"{lead} {pair.launches_needed} launches per side would settle it: raise repeats, or "
            "budget_s with repeats=auto."
        )
    elif pair.unit and pair.verdict == "inconclusive":
        yield f"Even {MAX_LAUNCHES} launches would not settle it: widen the margin."
    if pair.paired:
        yield (
            f"Compared in {pair.launches} pairs of launches, of {pair.steps} timed steps each. "
            "Raise train.steps if a slow step recurs less often than that."
        )
    if pair.moved_ms and pair.verdict != "same":
        changes = [f"{name[:60]} {ms:+,.2f}" for name, ms in pair.moved_ms.items()]
        operators = f"; within compute, {', '.join(changes[3:])}" if changes[3:] else ""
        yield f"In a traced step, in ms: {', '.join(changes[:3])}{operators}."
    yield from pair.warnings
