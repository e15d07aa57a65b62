"""A document on standard output."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import msgspec

from expbench.report.document import Document, Lines
from expbench.report.fitting import fitted
from expbench.report.terminal_table import printable, table_text


def to_terminal(document: Document) -> str:
    return "\n" + document.as_text(_lines, table_text)


def _lines(block: Lines) -> str:
    text = printable("\n".join(block.lines))
    return text if block.style == "code" else fitted(text)


def show(document: Document, render: Callable[[Document], str] = to_terminal) -> None:
    with reader_may_leave(sys.stdout):
        print(printable(render(document)))
    show_warnings(document)


def show_warnings(document: Document) -> None:
    for warning in document.warnings:
        print(fitted(printable(f"warning: {warning}")), file=sys.stderr)


def show_json(content: object) -> None:
    """Print JSON as UTF-8, regardless of the locale."""
    with reader_may_leave(sys.stdout):
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(content)) + b"\n")


@contextmanager
def reader_may_leave(stream: TextIO) -> Iterator[None]:
    """After `| head`, discards all further output, so that the exit status is still the jobs'."""
    try:
        yield
        stream.flush()
    except BrokenPipeError:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
