"""What a report says of a job that ran out of memory: what held it, and what would fit."""

from collections.abc import Iterator, Sequence

from expbench.diagnose.memory.report import failure_blocks, saving_blocks
from expbench.launch.task import task_of
from expbench.report.document import Block, Lines
from expbench.report.fixes import fixes_block
from expbench.results.collection import varying_keys
from expbench.results.schema import Result
from expbench.sweep.fixes import MAX_JOBS
from expbench.sweep.report.notes import job_suffix
from expbench.sweep.report.wording import job_name


def out_of_memory_blocks(result: Result) -> Iterator[Block]:
    if result.status == "oom":
        yield from failure_blocks(result.out_of_memory)
        yield from _what_to_change(result)


def out_of_memory_digest(results: Sequence[Result]) -> Iterator[Block]:
    """For the terminal. In a sweep, only the page has each job's tables."""
    if len(results) == 1:
        yield from out_of_memory_blocks(results[0])
        return
    failed = [result for result in results if result.status == "oom"]
    keys = varying_keys(results) if failed else []
    for result in failed[:MAX_JOBS]:
        yield Lines([f"Job {job_name(result, keys)} ran out of memory."])
        yield from failure_blocks(result.out_of_memory)[:1]
        yield from _what_to_change(result)
    if others := failed[MAX_JOBS:]:
        suffix = job_suffix([result.name for result in others], len(results))
        notes = [f"More ran out of memory{suffix}: see the report.", *others[0].fix_notes]
        yield fixes_block([], notes)


def _what_to_change(result: Result) -> Iterator[Block]:
    """Without a prediction, it falls back on estimates from the failure, or on general advice."""
    yield fixes_block(result.fixes, result.fix_notes)
    if result.fixes:
        return
    memory = result.out_of_memory and result.out_of_memory.memory
    if memory and memory.savings:
        yield from saving_blocks(memory)
    elif general := task_of(result.job).out_of_memory_fix(result.job):
        yield Lines([general])
