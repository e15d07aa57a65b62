"""summary.csv and report.html."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from expbench.config.keys import spell
from expbench.report.document import Document
from expbench.report.html import write_page
from expbench.results.collection import flat_row
from expbench.results.directory import write_atomically
from expbench.results.schema import Result

_STARTS_A_FORMULA = ("=", "+", "-", "@")


def write_report(results: Sequence[Result], folder: Path, document: Document) -> None:
    """`results` are in the order of the CSV's rows."""
    if results:
        write_atomically(folder / "summary.csv", _summary(results).encode(errors="replace"))
    write_page(folder / "report.html", document)


def _summary(results: Sequence[Result]) -> str:
    rows = list(map(flat_row, results))
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(rows[0])
    writer.writerows(map(_cell, row.values()) for row in rows)
    return table.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return spell(value)
    is_formula = isinstance(value, str) and value.lstrip().startswith(_STARTS_A_FORMULA)
    return f"'{value}" if is_formula else value
