"""The changes that would make a job fit, in words."""

from collections.abc import Iterator, Sequence

from expbench.report.document import Lines
from expbench.report.fitting import WIDTH, wrapped
from expbench.results.prediction import Remedy
from expbench.results.units import size


def fixes_block(
    fixes: Sequence[Remedy], notes: Sequence[str], heading: Sequence[str] = ()
) -> Lines:
    return Lines([*heading, *fix_lines(fixes, notes)], "code")


def fix_lines(fixes: Sequence[Remedy], notes: Sequence[str] = ()) -> list[str]:
    lines = []
    if fixes and fixes[0].fits:
        lines.append("Changes that are predicted to fit, the cheapest first:")
    elif fixes and fixes[0].needed_bytes <= fixes[0].capacity_bytes:
        lines.append("No change is sure to fit. The nearest leaves little room for error:")
    elif fixes:
        lines.append("No change that keeps the global batch is predicted to fit. The nearest is:")
    for number, fix in enumerate(fixes, start=1):
        if number > 1 and not fix.fits:
            lines.append("This may fit too, but leaves little room for error:")
        first, *others = _steps(fix)
        lines += wrapped(first, WIDTH, f"  {number}. " if fix.fits else "     ", "     ")
        for text in [*others, _effect(fix)]:
            lines += wrapped(text, WIDTH, "     ", "     ")
    for note in notes:
        lines += wrapped(note)
    return lines


def fix_sentence(fix: Remedy) -> str:
    """For a warning, which has room for one fix."""
    start = "To make it fit" if fix.fits else "No change is sure to fit. To come nearest"
    steps = [f"add {' '.join(fix.overrides)}"] if fix.overrides else []
    return f"{start}, {', and '.join([*steps, *fix.edits])}. {_effect(fix)}"


def _steps(fix: Remedy) -> Iterator[str]:
    if fix.overrides:
        yield " ".join(fix.overrides)
    yield from (f"In the script, {edit}." for edit in fix.edits)


def _effect(fix: Remedy) -> str:
    text = (
        f"Peak {size(fix.peak_bytes)}, needs {size(fix.needed_bytes)} of "
        f"{size(fix.capacity_bytes)}; {fix.time_ratio:.2f}x the time"
    )
    if fix.rank_ratio == 1:
        return f"{text}."
    return f"{text} on {fix.rank_ratio:g}x the ranks, so {fix.cost_ratio:.2f}x the cost."
