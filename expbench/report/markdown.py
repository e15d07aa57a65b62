"""Markdown in which a user's text stays text."""

import re
from collections.abc import Iterable, Sequence

# An underscore within a word starts no emphasis.
_SPECIAL = re.compile(r"[\\`*\[\]<>&|~@#$]|(?<![^\W_])_|_(?![^\W_])")


def escape_markdown(text: str) -> str:
    return _SPECIAL.sub(lambda match: f"&#{ord(match[0])};", " ".join(text.split()))


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(escape_markdown, line))} |" for line in lines)
