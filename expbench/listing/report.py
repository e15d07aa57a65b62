"""The table of past runs, and its JSON."""

from collections.abc import Sequence
from typing import Any

from expbench.listing.runs import Run
from expbench.report.document import Document, Lines, Table
from expbench.results.units import date, iso_date

_SHORT_COMMIT = 7


def runs_document(runs: Sequence[Run], remarks: Sequence[str], warnings: Sequence[str]) -> Document:
    rows = [[date(x.started_at), x.folder, _commit(x), _status(x), x.headline] for x in runs]
    table = Table(
        "runs",
        ["started", "folder", "commit", "status"],
        ["result"],
        rows,
        row_notes=[run.command for run in runs],
    )
    return Document([table, Lines(remarks)], warnings=warnings)


def as_json(runs: Sequence[Run]) -> dict[str, Any]:
    return {"runs": [vars(run) | {"started_at": iso_date(run.started_at)} for run in runs]}


def _commit(run: Run) -> str:
    return (run.commit or "")[:_SHORT_COMMIT] + ("+" if run.has_uncommitted_changes else "")


def _status(run: Run) -> str:
    """With the number of jobs, if only some have failed."""
    count = run.jobs.get(run.status, 0)
    return (
        f"{count} {run.status}"
        if count and run.status != "ok" and run.jobs.get("ok")
        else run.status
    )
