"""Tables and lines on standard output. Users' text is never read as markup."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNLIMITED_WIDTH = 10_000  # a file or a pipe has no edge to wrap at


def grid(words: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Columns of words, then columns of figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in words:
        table.add_column(Text(heading))
    for heading in figures:
        table.add_column(Text(heading), justify="right")
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def show(tables: Iterable[Table], lines: Iterable[str]) -> None:
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH, highlight=False)
    for table in tables:
        # Better to run over a narrow terminal's edge than to cut a figure short.
        roomy = console.options.update_width(_UNLIMITED_WIDTH)
        console.width = max(console.width, console.measure(table, options=roomy).maximum)
        console.print()
        console.print(table)
    console.print()
    for line in lines:
        console.print(Text(line), soft_wrap=True)
