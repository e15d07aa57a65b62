"""The document of a run or a sweep, for the terminal and report.html."""

import shlex
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

from expbench.compare.ranking import in_order_of
from expbench.report.document import Block, Document, Lines, PageOnly, Table, Text, TextOnly
from expbench.results.collection import setting, varying_keys
from expbench.results.metrics import table_columns
from expbench.results.schema import OPEN, Result
from expbench.results.units import counted, date, shown_path
from expbench.sweep.report import answer, page
from expbench.sweep.report.details import collectives_table, detail_lines, fit_lines
from expbench.sweep.report.memory import out_of_memory_digest
from expbench.sweep.report.notes import grouped_notes
from expbench.sweep.report.placement import placement_notes
from expbench.sweep.report.wording import abridged, status_counts

_UNFINISHED = "Not every job has finished. Run `expbench report` again when they have."
_MAX_NAMED = 4
_MAX_ROWS = 32  # in the terminal
_MINOR_COLUMNS = (
    *("launches", "tokens/J", "samples/s", "peak of", "global batch", "compile s", "data ms"),
    *("padding", "gradient Gbit/s", "expert imbalance", "bubble", "MFU"),
)


def sweep_document(
    results: Sequence[Result],
    folder: Path,
    explained: Collection[str] = (),
    with_ranking: bool = True,
    hidden: Collection[str] = (),
) -> Document:
    """`explained` names the jobs whose error has been printed already, and `hidden` the kinds of
    warning that the terminal leaves out.

    A command that draws its own conclusion leaves out the ranking, and keeps the jobs' order.
    """
    rankings = answer.conclusions(results) if with_ranking else []
    jobs = in_order_of([each.ranking for each in rankings], results) if with_ranking else results
    summary = list(answer.summary(results, rankings)) if with_ranking else []
    summary.append(Lines(list(placement_notes(results)), "warning"))
    if any(result.status in OPEN for result in results):
        summary.append(PageOnly(lambda: [Lines([_UNFINISHED], "warning")]))

    body: list[Block] = [PageOnly(partial(page.galleries, results, rankings))]
    if len(results) > 1 or any(result.step_ms for result in results):
        body += [PageOnly(lambda: [Lines(["Jobs"], "heading")]), _jobs_table(jobs, results)]
    body.append(PageOnly(partial(page.job_sections, jobs, rankings, folder)))
    body.append(TextOnly(partial(_job_notes, jobs, explained, hidden)))
    body.append(TextOnly(lambda: [Lines(list(_next_steps(results, folder)))]))
    return Document(body, summary, title=_title(results), subtitle=_subtitle(results, folder))


def where_results_are(folder: Path) -> str:
    has_page = (folder / "report.html").exists()
    return f"Results are in {shown_path(folder)}" + (", with report.html" if has_page else "")


def _next_steps(results: Sequence[Result], folder: Path) -> Iterator[str]:
    where = shlex.quote(shown_path(folder))
    if any(result.status in OPEN for result in results):
        yield f"Not finished: see `expbench status {where}`."
    elif len(results) == 1 and results[0].diagnosis and (folder / "result.json").exists():
        yield f"For operators and modules: expbench analyze {where}"
    yield where_results_are(folder)


def _title(results: Sequence[Result]) -> str:
    models = list(dict.fromkeys(result.job.model.label for result in results))
    keys = abridged([key for key in varying_keys(results) if key != "model"], _MAX_NAMED)
    return abridged(models, _MAX_NAMED) + (f", by {keys}" if keys else "")


def _subtitle(results: Sequence[Result], folder: Path) -> str:
    starts = [result.launches[0].started_at for result in results if result.launches]
    parts = [folder.resolve().name, starts and date(min(starts)), status_counts(results)]
    return " · ".join(map(str, filter(None, parts)))


def _jobs_table(jobs: Sequence[Result], as_planned: Sequence[Result]) -> Table:
    keys, columns = varying_keys(as_planned), table_columns(jobs)
    headings = ["job", *keys, "status"]
    rows = []
    for result in jobs:
        row: list[str | Text] = [Text(result.name, anchor=page.job_anchor(result))]
        row += [*(setting(result, key) for key in keys), Text(result.status, result.status)]
        for metric in columns.values():
            text = metric.cell(result)
            row.append(Text(text, sort_value=metric.value(result)) if text else "")
        rows.append(row)
    if len(jobs) == 1:  # it needs no name
        headings, rows = headings[1:], [rows[0][1:]]
    minor = ["status"] if all(result.status == "ok" for result in jobs) else []
    minor += [name for name in _MINOR_COLUMNS if name != "samples/s" or "tokens/s" in columns]
    return Table(
        "jobs",
        headings,
        list(columns),
        rows,
        range(_MAX_ROWS, len(rows)),
        wraps_headings=True,
        is_sortable=True,
        minor_columns=minor,
    )


def _job_notes(
    results: Sequence[Result], explained: Collection[str], hidden: Collection[str]
) -> Iterator[Block]:
    """A digest of what the page has in each job's section."""
    if (more := len(results) - _MAX_ROWS) > 0:
        yield Lines([f"The report and summary.csv have {counted(more, 'more job')}."])
    for result in results:
        yield collectives_table(result, f"job {result.name}" if len(results) > 1 else "op")
        yield Lines(list(fit_lines(result)))
    details: list[str] = []
    if len(results) == 1:
        details += detail_lines(results[0])
        if (diagnosis := results[0].diagnosis) and diagnosis.summary:
            details.append(diagnosis.summary.message)
    yield Lines(list(grouped_notes(results, explained, hidden)))
    yield Lines(details)
    yield from out_of_memory_digest(results)
