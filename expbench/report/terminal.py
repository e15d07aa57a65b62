"""Tables and lines on standard output. A table runs over a narrow terminal's edge, uncut."""

import re
import sys
from collections.abc import Iterable, Sequence

import msgspec

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a user's text must not drive the terminal


def grid(words: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Columns of words, then columns of figures. A heading may have several lines."""
    headings = [heading.split("\n") for heading in (*words, *figures)]
    height = max(map(len, headings))
    head = list(zip(*([""] * (height - len(lines)) + lines for lines in headings), strict=True))
    body = [[" ".join(cell.splitlines()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*head, *body, strict=True)]

    def line(cells: Sequence[str]) -> str:
        return "  ".join(
            cell.ljust(width) if place < len(words) else cell.rjust(width)
            for place, (cell, width) in enumerate(zip(cells, widths, strict=True))
        ).rstrip()

    rule = "─" * (sum(widths) + 2 * len(widths) - 2)
    return "\n".join([*map(line, head), rule, *map(line, body)])


def show(tables: Iterable[str], lines: Iterable[str]) -> None:
    print("\n" + _CONTROL.sub("?", "\n\n".join(filter(None, [*tables, "\n".join(lines)]))))


def show_json(content: object) -> None:
    """In UTF-8, whatever the locale."""
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(content)) + b"\n")
