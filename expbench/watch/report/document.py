"""The document of `analyze` and `report` for a watched run."""

import shlex
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from expbench.diagnose.difference_report import difference_document
from expbench.diagnose.memory.report import memory_blocks, saving_blocks
from expbench.diagnose.trace.reading import Reading
from expbench.report.document import (
    Answer,
    Block,
    Charts,
    Details,
    Document,
    Lines,
    PageOnly,
    Table,
    TextOnly,
)
from expbench.results.diagnosis import describe_ranks
from expbench.results.units import counted, duration, percent
from expbench.watch.analysis import analyze_run
from expbench.watch.history import History
from expbench.watch.reading.run import read_run
from expbench.watch.report.blocks import finding_lines, progress_lines, ranks_table
from expbench.watch.report.charts import goodput_chart, history_charts
from expbench.watch.schema import GOODPUT_PARTS, Goodput, Stack, WatchAnalysis

_TERMINAL_STACKS, _TERMINAL_FRAMES = 4, 6
_USUAL = (
    "Usual steps leave out the warm-up, and steps that were traced or that compiled, evaluated or "
    "saved. Ranks wait for each other in backward, so a straggler shows outside it."
)


def analyze_folder(folder: Path, reading: Reading) -> tuple[Document, WatchAnalysis]:
    analysis, history = analyze_run(read_run(folder), reading)
    return _document(analysis, history, folder.resolve().name), analysis


def _document(analysis: WatchAnalysis, history: History, title: str) -> Document:
    progress = list(progress_lines(analysis, analysis.speed))
    answer = Answer([_goodput_line(analysis.goodput), *progress])
    goodput, findings = _goodput_table(analysis.goodput), Lines(finding_lines(analysis), "finding")
    ranks, traces = ranks_table(analysis, analysis.ranks), _traces_table(analysis)
    memory = list(memory_blocks(analysis.memory)) if analysis.memory else []
    advice = _memory_advice(analysis)

    def page() -> Iterator[Block]:
        yield from (answer, Charts(partial(goodput_chart, analysis.goodput)), goodput)
        if findings.lines:
            yield from (Lines(["Findings"], "heading"), findings)
        yield from (*advice, *memory, *_evidence(analysis))
        yield Charts(partial(history_charts, analysis, history), "Over the steps", _USUAL)
        for heading, table in (("Ranks", ranks), ("Traces", traces)):
            if table.rows:
                yield from (Lines([heading], "heading"), table)

    def text() -> Iterator[Block]:
        yield from (answer, findings, *advice, goodput, ranks, traces)
        yield from (*stack_lines(analysis.stacks), *memory)

    return Document(
        body=[PageOnly(page), TextOnly(text)],
        warnings=analysis.warnings,
        title=title,
        subtitle=f"watching {shlex.join(analysis.command)}",
    )


def _memory_advice(analysis: WatchAnalysis) -> list[Block]:
    if not analysis.predict_command:
        return []
    hint = " (NAME is such as h100)" if "hardware=NAME" in analysis.predict_command else ""
    return [
        *(saving_blocks(analysis.memory) if analysis.memory else []),
        Lines([f"To price such changes for the whole step, with no GPU{hint}:"]),
        Lines([f"  {analysis.predict_command}"], "code"),
    ]


def stack_lines(stacks: list[Stack]) -> Iterator[Lines]:
    """The innermost frames of the main thread, whose stack comes last."""
    for stack in stacks[:_TERMINAL_STACKS]:
        frames = stack.text.rpartition("(most recent call first):\n")[2].splitlines()
        yield Lines(
            [f"Stack of {describe_ranks(stack.ranks)}:", *frames[:_TERMINAL_FRAMES]], "code"
        )


def _goodput_line(goodput: Goodput) -> str:
    if goodput.training_share is None:
        return "No wall time has been recorded."
    line = (
        f"Goodput: {percent(goodput.training_share)} of {duration(goodput.wall_s)} of wall time "
        "went into training steps."
    )
    if goodput.lost_steps:
        line += f" Restarts lost {counted(goodput.lost_steps, 'step')} that had not been saved."
    return line


def _goodput_table(goodput: Goodput) -> Table:
    rows = [
        [GOODPUT_PARTS[part], f"{seconds:,.2f}", percent(seconds / goodput.wall_s)]
        for part, seconds in goodput.parts_s.items()
        if goodput.wall_s and (seconds or part not in ("tracing", "shutdown"))
    ]
    return Table("goodput", ["wall time"], ["seconds", "share"], rows)


def _traces_table(analysis: WatchAnalysis) -> Table:
    rows = [
        [x.folder, f"{x.first_step:,} to {x.last_step:,}", x.trigger, describe_ranks(x.ranks)]
        for x in analysis.traces
    ]
    return Table("traces", ["trace", "steps", "taken for", "of"], [], rows)


def _evidence(analysis: WatchAnalysis) -> Iterator[Block]:
    for number, stack in enumerate(analysis.stacks):
        title, text = f"Stack of {describe_ranks(stack.ranks)}", Lines([stack.text], "code")
        yield Details(f"stack-{number}", title, [], [text], is_open=number == 0)
    for number, finding in enumerate(analysis.findings):
        if trace := finding.trace:
            title = (
                f"The {finding.kind.replace('_', ' ')} in a trace (B), against healthy steps (A)"
            )
            files = Lines([f"A is {trace.a}, and B is {trace.b}."], "quiet")
            blocks = difference_document(trace, title).body
            yield Details(f"trace-{number}", title, [], [files, *blocks])
