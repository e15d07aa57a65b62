"""Fitting sentences and names into the width of a terminal."""

import re
import shutil
import textwrap
from collections.abc import Sequence
from itertools import pairwise
from os.path import commonprefix

WIDTH = 100  # of output that is piped
_NO_BREAK = "\0"
# A number with its unit, and a command, which has to stay on one line to be copied.
_UNBROKEN = re.compile(
    r"(at \S*)?\d (ms|s|[KMG]iB|\w+/s)\b|\d x \d|`[^`]*`|(?<=: )expbench .*|(?<=try )(\S+=\S+ ?)+$"
)


def terminal_width() -> int:
    return shutil.get_terminal_size((WIDTH, 0)).columns


def wrapped(text: str, width: int = WIDTH, first_indent: str = "", indent: str = "  ") -> list[str]:
    """A long word, such as a path or an override, stays whole."""
    if len(first_indent + text) <= width:
        return [first_indent + text]
    lines = textwrap.wrap(
        _UNBROKEN.sub(lambda match: match[0].replace(" ", _NO_BREAK), text),
        width,
        initial_indent=first_indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace(_NO_BREAK, " ") for line in lines]


def fitted(text: str) -> str:
    """Wraps each line at the terminal's width, and indents the rest of it."""
    width, lines = terminal_width(), []
    for line in text.split("\n"):
        lines += wrapped(line, width, indent=" " * (len(line) - len(line.lstrip()) + 2))
    return "\n".join(lines)


def shortened(names: Sequence[str], width: int) -> list[str]:
    """Each keeps its start and, if another name starts alike, the place where the two differ."""
    shared = dict.fromkeys(names, 0)  # the longest start that a name has in common with another
    for pair in pairwise(sorted(shared)):
        length = len(commonprefix(pair))  # noqa: RUF071  (they are not paths)
        shared |= {name: max(shared[name], length) for name in pair}
    return [name if len(name) <= width else _cut(name, shared[name], width) for name in names]


def _cut(name: str, differs_at: int, width: int) -> str:
    if differs_at < width - 2:
        return name[: width - 1] + "…"
    head = width // 2
    room = width - head - 1
    rest = name[min(max(head, differs_at - room // 3), len(name) - room) :]
    return f"{name[:head]}…{rest if len(rest) <= room else rest[: room - 1] + '…'}"
