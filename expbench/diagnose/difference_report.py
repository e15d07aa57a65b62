"""The document of the difference between two traces."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from expbench.diagnose.charts import parts_chart
from expbench.diagnose.trace.difference import Change, Difference
from expbench.report.document import Answer, Charts, Document, Table, Text
from expbench.report.fitting import shortened
from expbench.report.plots import FASTER, SLOWER, Chart, Point, bars
from expbench.results.diagnosis import PARTS
from expbench.results.units import figure

_ROWS = 12
_LABEL_WIDTH = 35
# A module's time is without its children's, so that a change is listed once.
_TITLES = {"part": "part", "module": "module (self time)", "operator": "operator (self time)"}
_CAVEAT = (
    "A trace is one launch, slowed by its profiler. To know which is faster, use `expbench ab`."
)


def difference_document(difference: Difference, title: str) -> Document:
    return Document(
        body=[Charts(partial(_charts, difference)), *_tables(difference)],
        summary=[Answer(list(_lines(difference)))],
        warnings=difference.warnings,
        title=title,
        subtitle=f"A is {difference.a}, and B is {difference.b}",
    )


def _lines(difference: Difference) -> Iterator[str]:
    step = difference.step
    ratio = f", {step.b_ms / step.a_ms:.2f} times as long" if step.a_ms else ""
    yield f"A traced step takes {figure(step.a_ms)} ms in A and {figure(step.b_ms)} ms in B{ratio}."
    for kind, changes in _moved(difference).items():
        own = "" if kind == "part" else " of self time"
        yield f"The {kind} that moved most is {changes[0].name}, by {_signed(changes[0])} ms{own}."
    yield _CAVEAT


def _tables(difference: Difference) -> Iterator[Table]:
    for kind, changes in _moved(difference).items():
        rows: list[list[str | Text]] = [
            [x.name, figure(x.a_ms), figure(x.b_ms), Text(_signed(x), _direction(x))]
            for x in changes
        ]
        columns = ["A, ms per step", "B, ms per step", "moved"]
        yield Table(f"{kind}s", [_TITLES[kind]], columns, rows, name_column=_TITLES[kind])


def _charts(difference: Difference) -> Iterator[Chart]:
    sides = {
        "A": {change.name: change.a_ms for change in difference.parts},
        "B": {change.name: change.b_ms for change in difference.parts},
    }
    yield parts_chart("Where a traced step goes", sides)
    for kind, changes in _moved(difference).items():
        if kind != "part":
            labels = shortened([x.name.rpartition("/")[2] for x in changes], _LABEL_WIDTH)
            points = [
                Point(f"{n}. {label}", x.moved_ms, note=x.name)
                for n, (label, x) in enumerate(zip(labels, changes, strict=True), 1)
            ]
            marker = {"color": [SLOWER if x.moved_ms > 0 else FASTER for x in changes]}
            title, unit = f"The {kind}s whose self time moved", "ms per step: right is slower in B"
            yield bars(title, unit, points, rangemode="tozero", marker=marker)


def _moved(difference: Difference) -> dict[str, Sequence[Change]]:
    kinds = {
        "part": [replace(change, name=PARTS[change.name]) for change in difference.parts],
        "module": difference.modules,
        "operator": difference.operators,
    }
    moved = {kind: [x for x in changes if x.moved_ms][:_ROWS] for kind, changes in kinds.items()}
    return {kind: changes for kind, changes in moved.items() if changes}


def _direction(change: Change) -> str:
    return "slower" if change.moved_ms > 0 else "faster"


def _signed(change: Change) -> str:
    return ("+" if change.moved_ms > 0 else "") + figure(change.moved_ms)
