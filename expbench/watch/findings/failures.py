"""Why a job has no steps, and what its records lack."""

from collections import defaultdict
from collections.abc import Iterator

from expbench.results.diagnosis import describe_ranks
from expbench.watch.reading.run import Run
from expbench.watch.schema import State


def why_no_steps(run: Run, state: State) -> Iterator[str]:
    """Nothing, for a job that has steps or is just starting."""
    events = (event for process in run.processes for event in process.all("no_step"))
    reasons = [*dict.fromkeys(event["reason"] for event in events), *run.unobserved]
    if run.steps:
        return
    yield from (f"No step can be seen. {reason}" for reason in reasons)
    if reasons or state.is_live:
        return
    if run.processes:
        yield "No step was seen: the job ended before an optimizer's first update."
    else:
        yield (
            "No step was seen: no Python process joined a process group or ran a backward pass. If "
            "the command does train, it may use `python -E` or `-I`, replace PYTHONPATH, or train "
            "in a container or on a node that cannot see this folder."
        )


def record_warnings(run: Run) -> Iterator[str]:
    """What the records lack."""
    stopped = defaultdict[str, list[int]](list)
    for process in run.processes:
        if event := process.last("gave_up"):
            stopped[event["reason"]].append(process.rank)
    for reason, ranks in stopped.items():
        yield f"Recording stopped early on {describe_ranks(sorted(set(ranks)))}: {reason}"
    if run.steps:
        yield from (f"A process was not observed. {reason}" for reason in run.unobserved)
    missing = {rank for each in run.attempts if each.steps for rank in each.missing_ranks}
    if missing:
        yield (
            f"There are no records of {describe_ranks(sorted(missing))}, so a fault there shows "
            "only as the others' waiting. Every node must be able to write to this folder."
        )
