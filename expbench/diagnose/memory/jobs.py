"""A measured job that ran out of memory: what its result says, and what `analyze` shows of that."""

from contextlib import suppress
from pathlib import Path

from expbench.diagnose.hangs.files import rank_of
from expbench.diagnose.memory.findings import MemoryAnalysis, memory_findings
from expbench.diagnose.memory.reading import read_snapshot
from expbench.diagnose.memory.report import saving_blocks, snapshot_document
from expbench.report.document import Block, Document
from expbench.report.fixes import fixes_block
from expbench.results.diagnosis import Finding
from expbench.results.directory import RunDirectory, natural_order
from expbench.results.memory import MemoryDiagnosis, OutOfMemory
from expbench.results.schema import Error, Result
from expbench.system.errors import requested_bytes
from expbench.system.pickles import Unreadable


def out_of_memory_of(directory: RunDirectory, error: Error) -> OutOfMemory:
    """From the snapshot of the rank that failed first, or else of any that ran out too."""
    own = directory.snapshot_file(error.rank or 0)
    for file in (own, *sorted(own.parent.glob("rank*.pickle"), key=natural_order)):
        if memory := _failure_in(file):
            held, request = memory.held_bytes, memory.oom_request_bytes
            return OutOfMemory(memory.rank, held, request, memory.capacity_bytes, memory)
    return OutOfMemory(error.rank, request_bytes=requested_bytes(error.message))


def _failure_in(file: Path) -> MemoryDiagnosis | None:
    """An earlier launch with profiler=memory may have left a snapshot without one."""
    with suppress(Unreadable, OSError, MemoryError):
        for memory in read_snapshot(file):
            if memory.is_at_failure:
                memory.rank = rank_of(file)
                return memory
    return None


def analyze_failure(result: Result, title: str) -> tuple[Document, MemoryAnalysis]:
    failure = result.out_of_memory or OutOfMemory(result.error.rank if result.error else None)
    if memory := failure.memory:
        findings = list(memory_findings(memory))
    else:
        message = result.error.message if result.error else "The job ran out of memory."
        findings = [Finding("out_of_memory", 0.0, message, None, rank=failure.rank)]
    ending: list[Block] = saving_blocks(memory) if memory and not result.fixes else []
    if result.fixes or result.fix_notes:
        ending.append(fixes_block(result.fixes, result.fix_notes))
    analysis = MemoryAnalysis(memory, findings, [], result.fixes, result.fix_notes)
    return snapshot_document(analysis, title, ending), analysis
