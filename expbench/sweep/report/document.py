"""The document of a run or a sweep, for the terminal and report.html."""

import shlex
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

from expbench.compare.ranking import ranked
from expbench.report.document import Block, Document, Lines, PageOnly, Table, Text, TextOnly
from expbench.results.collection import setting, varying_keys
from expbench.results.metrics import table_columns
from expbench.results.schema import OPEN, Result
from expbench.sweep.report import answer, page
from expbench.sweep.report.details import collectives_table, detail_lines, fit_lines
from expbench.sweep.report.memory import out_of_memory_digest
from expbench.sweep.report.notes import grouped_notes
from expbench.sweep.report.placement import placement_notes
from expbench.sweep.report.wording import status_counts

_UNFINISHED = "Not every job has finished. Run `expbench report` again when they have."


def sweep_document(
    results: Sequence[Result],
    folder: Path,
    explained: Collection[str] = (),
    with_ranking: bool = True,
    hidden: Collection[str] = (),
) -> Document:
    """`explained` names the jobs whose error has been printed already, and `hidden` the kinds of
    warning that the terminal leaves out.

    A command that draws its own conclusion from the jobs leaves out the ranking.
    """
    rankings = answer.conclusions(results) if with_ranking else []
    summary = list(answer.summary(results, rankings)) if with_ranking else []
    summary.append(Lines(list(placement_notes(results)), "warning"))
    closing = []
    if any(result.status in OPEN for result in results):
        summary.append(PageOnly(lambda: [Lines([_UNFINISHED], "warning")]))
        closing.append(f"Not finished: see `expbench status {shlex.quote(str(folder))}`.")
    summary.append(TextOnly(lambda: [Lines([*closing, where_results_are(folder)])]))

    body: list[Block] = [PageOnly(partial(page.galleries, results, rankings))]
    if len(results) > 1 or any(result.step_ms for result in results):
        body += [PageOnly(lambda: [Lines(["Jobs"], "heading")]), _jobs_table(results)]
    body.append(PageOnly(partial(page.job_sections, results, rankings, folder)))
    body.append(TextOnly(partial(_job_notes, results, explained, hidden)))
    return Document(body, summary, title=folder.resolve().name, subtitle=status_counts(results))


def where_results_are(folder: Path) -> str:
    has_page = (folder / "report.html").exists()
    return f"Results are in {folder}" + (", with report.html" if has_page else "")


def _jobs_table(results: Sequence[Result]) -> Table:
    keys, columns = varying_keys(results), table_columns(results)
    headings = ["job", *keys, "status"]
    rows = []
    for index, result in enumerate(ranked(results)):
        row: list[str | Text] = [Text(result.name, anchor=page.job_anchor(index))]
        row += [*(setting(result, key) for key in keys), Text(result.status, result.status)]
        for metric in columns.values():
            text = metric.cell(result)
            row.append(Text(text, sort_value=metric.value(result)) if text else "")
        rows.append(row)
    if len(results) == 1:  # it needs no name
        headings, rows = headings[1:], [rows[0][1:]]
    return Table("jobs", headings, list(columns), rows, wraps_headings=True, is_sortable=True)


def _job_notes(
    results: Sequence[Result], explained: Collection[str], hidden: Collection[str]
) -> Iterator[Block]:
    """A digest of what the page has in each job's section."""
    for result in results:
        yield collectives_table(result, f"job {result.name}" if len(results) > 1 else "op")
        yield Lines(list(fit_lines(result)))
    details: list[str] = []
    if len(results) == 1:
        details += detail_lines(results[0])
        if (diagnosis := results[0].diagnosis) and diagnosis.summary:
            details.append(diagnosis.summary.message)
    yield Lines([*details, *grouped_notes(results, explained, hidden)])
    yield from out_of_memory_digest(results)
