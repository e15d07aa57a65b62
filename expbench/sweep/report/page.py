"""The parts of a sweep's document that only report.html shows: charts, and a section per job."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from expbench.compare.revisions import histories
from expbench.diagnose.report import diagnosis_tables, finding_lines, summary_lines
from expbench.report.document import Block, Charts, Details, Lines, Links, Text
from expbench.report.plots import title_with_count
from expbench.results.collection import label, varying_keys
from expbench.results.directory import natural_order
from expbench.results.schema import Environment, Result
from expbench.results.units import counted
from expbench.sweep.report import charts, details
from expbench.sweep.report.answer import Conclusion
from expbench.sweep.report.memory import out_of_memory_blocks
from expbench.sweep.report.wording import describe_job, error_summary, with_rank

_LINKED = ("result.json", "trace_merged.json.gz", "graph.*", "traces/*", "logs/*", "slurm/*.log")
_TRACE_TABLES = ("top_modules", "roofline")
_MAX_GALLERIES, _CAPTION_WIDTH = 12, 160
_MAX_WITH_CHARTS = 100  # jobs; each takes about 10 KB, compressed
_NO_CHARTS = (
    f"Only the first {_MAX_WITH_CHARTS} jobs have charts. For this one's, run `expbench report` on "
    "its folder."
)
_ERROR_BARS = "Error bars are 95% intervals across launches."


def galleries(results: Sequence[Result], rankings: Sequence[Conclusion]) -> Iterator[Block]:
    by_revision = histories(results)
    title = title_with_count("History", len(by_revision), _MAX_GALLERIES, "first")
    drawn = partial(map, charts.history_chart, by_revision[:_MAX_GALLERIES])
    yield Charts(drawn, title, _ERROR_BARS)
    for found in rankings[:_MAX_GALLERIES]:
        yield Charts(partial(charts.sweep_charts, found.ranking), found.workload, _ERROR_BARS)
    if (more := len(rankings) - _MAX_GALLERIES) > 0:
        yield Lines([f"The charts of {counted(more, 'more workload')} are left out."], "quiet")
    with_collectives = [result for result in results if result.collectives]
    yield Charts(partial(charts.bandwidth_charts, with_collectives), "The network")


def job_anchor(result: Result) -> str:
    return f"job-{result.name}"


def job_sections(
    results: Sequence[Result], rankings: Sequence[Conclusion], folder: Path
) -> Iterator[Block]:
    extra_times = {name: line for found in rankings for name, line in found.extra_times.items()}
    keys, is_single_job = varying_keys(results), (folder / "result.json").exists()
    if results:
        yield Lines(["Each job"], "heading")
    for index, result in enumerate(results):
        caption = [Text(label(result, keys)), Text(result.status, result.status)]
        if result.error:
            caption.append(Text(error_summary(result.error)[:_CAPTION_WIDTH], "quiet"))
        blocks = [
            Lines([result.command], "code"),
            *_job_blocks(result, extra_times.get(result.name), has_charts=index < _MAX_WITH_CHARTS),
            _links(folder, folder if is_single_job else folder / result.name),
        ]
        yield Details(job_anchor(result), f"job {result.name}", caption, blocks, is_open=index == 0)


def _job_blocks(result: Result, extra_time: str | None, has_charts: bool) -> Iterator[Block]:
    diagnosis = result.diagnosis
    if result.error:
        yield Lines([with_rank(result.error)], "code")
    yield from out_of_memory_blocks(result)
    if diagnosis:
        yield Lines(list(finding_lines(diagnosis)), "finding")
    yield Lines(result.warnings, "warning")
    lines = [
        describe_job(result) if result.status != "skipped" else None,
        *details.detail_lines(result),
        *(summary_lines(diagnosis) if diagnosis else ()),
        extra_time,
        *details.fit_lines(result),
        *result.notes,
    ]
    yield Lines([line for line in lines if line])
    yield Charts(partial(charts.job_charts, result)) if has_charts else Lines([_NO_CHARTS], "quiet")
    yield details.collectives_table(result, "op")
    if has_charts and diagnosis and diagnosis.summary:
        yield from (table for table in diagnosis_tables(diagnosis) if table.name in _TRACE_TABLES)
    if result.environment:
        yield Lines(list(_environment_lines(result.environment)), "quiet")


def _links(page_folder: Path, job_folder: Path) -> Links:
    files = (file for kind in _LINKED for file in sorted(job_folder.glob(kind), key=natural_order))
    return Links({file.name: str(file.relative_to(page_folder)) for file in files})


def _environment_lines(found: Environment) -> Iterator[str]:
    yield f"Device: {found.device}, {found.backend}, {found.threads} thread(s) per rank"
    yield "Nodes: " + ", ".join(f"{node.hostname} ({node.interface})" for node in found.nodes)
    yield "Versions: " + ", ".join(f"{name} {version}" for name, version in found.versions.items())
    if found.git_commit:
        yield f"Commit: {found.git_commit}" + (", with changes" if found.git_dirty else "")
    if found.variables:
        yield "Variables: " + " ".join(f"{name}={value}" for name, value in found.variables.items())
