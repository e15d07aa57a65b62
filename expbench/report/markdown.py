"""A document as Markdown, for a pull request or TensorBoard."""

import re

from expbench.report.document import Document, Lines, Table

# An underscore inside a word does not start emphasis, so it needs no escaping.
_SPECIAL = re.compile(r"[\\`*\[\]<>&|~@#$]|(?<![^\W_])_|_(?![^\W_])")


def to_markdown(document: Document) -> str:
    return document.as_text(_lines, _table)


def _lines(block: Lines) -> str:
    return "\n".join(f"- {_escape(line)}" for line in block.lines)


def _table(table: Table) -> str:
    headings = [*table.text_columns, *table.number_columns]
    rows = [headings, ["---"] * len(headings), *table.rows]
    return "\n".join(f"| {' | '.join(_escape(str(cell)) for cell in row)} |" for row in rows)


def _escape(text: str) -> str:
    return _SPECIAL.sub(lambda match: f"&#{ord(match[0])};", " ".join(text.split()))
