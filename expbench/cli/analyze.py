"""Explain a slow step from its traces, memory from snapshots, or a hang from its dumps."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from expbench.cli.output import add_output_flags, write_output
from expbench.cli.traces import add_workers_flag, reading_traces
from expbench.diagnose.hangs.files import find_dumps
from expbench.diagnose.memory.files import find_snapshots
from expbench.diagnose.report import diagnosis_document
from expbench.report.document import Document
from expbench.sweep.exits import OK
from expbench.watch.layout import MANIFEST

if TYPE_CHECKING:
    from expbench.diagnose.trace.reading import Reading

Analysis = tuple[Document, object]  # and what --json prints


def analyze(argv: Sequence[str]) -> int:
    parser = ArgumentParser(prog="expbench analyze", description=__doc__)
    parser.add_argument(
        "path",
        type=Path,
        help="a run directory, also a watched one; a trace, or a folder or archive of them; a "
        "memory snapshot, or a folder of them; or a folder of flight-recorder dumps",
    )
    add_output_flags(parser, html=True)
    add_workers_flag(parser)
    args = parser.parse_args(argv)
    path = args.path
    with reading_traces(args) as reading:
        # One for each kind of input. Each returns None if the path is of another kind.
        analysis = _watched(path, reading) or _run(path, reading)
        analysis = analysis or _dumps(path, reading) or _snapshots(path, reading)
        analysis = analysis or _traces(path, reading)
    write_output(args, *analysis)
    return OK


def _watched(path: Path, reading: "Reading") -> Analysis | None:
    if not (path / MANIFEST).is_file():
        return None
    from expbench.watch.report.document import analyze_folder

    return analyze_folder(path, reading)


def _run(path: Path, reading: "Reading") -> Analysis | None:
    if not ((path / "result.json").is_file() and (path / "job.yaml").is_file()):
        return None
    from expbench.diagnose.trace.runs import diagnose_job
    from expbench.launch.task import task_of
    from expbench.results.directory import RunDirectory

    directory = RunDirectory(path)
    result = directory.read_result()
    if result.status == "oom":
        from expbench.diagnose.memory.jobs import analyze_failure

        return analyze_failure(result, _title(path))
    diagnosis = diagnose_job(directory, result, task_of(result.job), reading)
    return diagnosis_document(diagnosis, _title(path)), diagnosis


def _dumps(path: Path, reading: "Reading") -> Analysis | None:
    if not (files := find_dumps(path)):
        return None
    from expbench.diagnose.hangs.reading import read_dumps
    from expbench.diagnose.hangs.report import diagnose_dumps, hang_document

    diagnosis = diagnose_dumps(*read_dumps(files, reading.workers))
    return hang_document(diagnosis, _title(path)), diagnosis


def _snapshots(path: Path, reading: "Reading") -> Analysis | None:
    if not (files := find_snapshots(path)):
        return None
    from expbench.diagnose.memory.findings import MemoryAnalysis, memory_findings
    from expbench.diagnose.memory.reading import read_snapshots
    from expbench.diagnose.memory.report import saving_blocks, snapshot_document

    memory, warnings = read_snapshots(files, reading.workers)
    analysis = MemoryAnalysis(memory, list(memory_findings(memory)), warnings)
    return snapshot_document(analysis, _title(path), saving_blocks(memory)), analysis


def _traces(path: Path, reading: "Reading") -> Analysis:
    from expbench.diagnose.trace.diagnose import diagnose

    diagnosis = diagnose(path, reading=reading)
    return diagnosis_document(diagnosis, _title(path)), diagnosis


def _title(path: Path) -> str:
    """With as many of its folders as it takes to be more than `3` or `traces`."""
    parts = path.resolve().parts
    telling = (n for n, x in enumerate(parts) if not (x.isdecimal() or x in ("traces", "memory")))
    return str(Path(*parts[max(telling) :]))
