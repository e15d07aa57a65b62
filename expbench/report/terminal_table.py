"""A table as aligned text. It is narrowed as far as it allows, and no figure is ever cut."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from expbench.report.document import Table
from expbench.report.fitting import shortened, terminal_width

# User-supplied text must not send control sequences to the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_AFTER_SEPARATOR = re.compile(r"(?<=[._])")
_GAP = "  "
_MIN_NAME_WIDTH = 24


@dataclass
class _Column:
    name: str
    heading: list[str]  # its lines
    cells: list[str]
    is_number: bool

    @property
    def width(self) -> int:
        return max(map(_length, {*self.heading, *self.cells}))


def printable(text: str) -> str:
    return _CONTROL.sub("?", text)


def table_text(table: Table) -> str:
    shown = [index for index in range(len(table.rows)) if index not in table.minor_rows]
    if not shown:
        return ""
    columns = list(_columns(table, shown))
    _narrow(columns, table)
    widths, depth = [column.width for column in columns], max(len(x.heading) for x in columns)
    grid = [
        [_padded(text, width, x.is_number) for text in [""] * (depth - len(x.heading)) + x.heading]
        + ["─" * width]
        + [_padded(text, width, x.is_number) for text in x.cells]
        for x, width in zip(columns, widths, strict=True)
    ]
    lines = [_GAP.join(cells).rstrip() for cells in zip(*grid, strict=True)]
    lines[depth] = "─" * len(lines[depth])
    if table.row_notes:
        room = terminal_width() - len(_GAP)
        for position, index in enumerate(shown, start=depth + 1):
            lines[position] += f"\n{_GAP}{shortened([_one_line(table.row_notes[index])], room)[0]}"
    return "\n".join(lines)


def _columns(table: Table, shown: Sequence[int]) -> Iterator[_Column]:
    for number, name in enumerate([*table.text_columns, *table.number_columns]):
        heading, is_number = _one_line(name), number >= len(table.text_columns)
        if table.wraps_headings:
            heading = heading.replace(" ", "\n") if is_number else heading.replace(".", ".\n", 1)
        cells = [_one_line(str(table.rows[index][number])) for index in shown]
        yield _Column(name, heading.split("\n"), cells, is_number)


def _narrow(columns: list[_Column], table: Table) -> None:
    def excess() -> int:
        return sum(x.width + len(_GAP) for x in columns) - len(_GAP) - terminal_width()

    if table.wraps_headings and excess() > 0:
        for column in (x for x in columns if not x.is_number):
            column.heading = list(filter(None, _AFTER_SEPARATOR.split("".join(column.heading))))
            column.heading = column.heading or [""]
    for name in table.minor_columns:
        if excess() > 0:
            columns[:] = [column for column in columns if column.name != name]
    for column in (x for x in columns if x.name == table.name_column):
        column.cells = shortened(column.cells, max(column.width - excess(), _MIN_NAME_WIDTH))


def _one_line(text: str) -> str:
    return text if text.isprintable() else printable(" ".join(text.splitlines()).replace("\t", " "))


def _length(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # late, because it is slow to import

    return cell_len(text)


def _padded(text: str, width: int, is_number: bool) -> str:
    padding = " " * (width - _length(text))
    return padding + text if is_number else text + padding
