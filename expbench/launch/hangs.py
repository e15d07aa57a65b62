"""The failure that a hung launch ends with."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from expbench.config.schema import Job
from expbench.diagnose.hangs.rule import RawDumps, diagnose_hang
from expbench.launch.protocol import Failure, Stacks
from expbench.launch.task import task_of
from expbench.results.directory import RunDirectory
from expbench.results.schema import Error


def describe_hang(
    job: Job, replies: Sequence[Stacks], is_in_step: bool, directory: RunDirectory
) -> Failure:
    """Builds the failure for a hung launch, and appends each rank's stack to its log."""
    stacks = {rank: text for reply in replies for rank, text in reply.by_rank.items()}
    waiting = {rank for reply in replies for rank in reply.waiting}
    key = "step_timeout_s" if is_in_step else "startup_timeout_s"
    task = task_of(job)
    what = task.hung_step if is_in_step else task.hung_start_up
    ranks = max(job.processes, sum(reply.ranks for reply in replies))  # a command starts its own
    hang = diagnose_hang(
        collectives_by_rank(replies),
        stacks,
        world_size=ranks,
        waiting=waiting,
        is_asynchronous=not job.uses_gloo,
    )
    no_step = next((reply.no_step for reply in replies if reply.no_step), "")
    why = " ".join(filter(None, [no_step, hang.message])) if stacks else no_step or hang.message
    has_stacks = "Each rank's stack is in its log. " if stacks else ""
    message = (
        f"{what} more than cluster.{key}={getattr(job.cluster, key):g}. {why}\n"
        f"  {has_stacks}If the job is only slow, raise that limit."
    )
    if hang.cause == "mismatch":
        message = f"The job hung. {hang.message}"
    message += task.quoted_output(directory.log_file(min(hang.rank or 0, job.processes - 1)))
    for number, stack in stacks.items():
        with suppress(OSError), directory.log_file(number).open("a") as log:
            log.write(f"\nWhen the job hung:\n{stack}")
    by_rank = [stacks.get(number) for number in range(ranks)]
    return Failure("timeout", Error(hang.rank, message, by_rank), at=0.0)


def collectives_by_rank(replies: Iterable[Stacks]) -> RawDumps:
    return {rank: dumps for reply in replies for rank, dumps in reply.collectives.items()}
