"""Telling, from every rank's stack, which one a hang is waiting for."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from expbench.config.schema import Job
from expbench.results.directory import RunDirectory
from expbench.results.messages import Failure
from expbench.results.schema import Error

_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+) in (?P<function>.*)')
# Where a healthy rank stands while it waits for another, or for its device.
_WAITING = re.compile(
    r"torch/(distributed/|nn/parallel/|autograd/graph\.py|_ops\.py|_tensor\.py)"
    r"|torch/(accelerator|cuda|xpu)/|expbench/engine/(rank|loop|collectives)\.py"
)


def blame_hang(
    job: Job, stacks: Mapping[int, str], is_in_step: bool, directory: RunDirectory
) -> Failure:
    key = "step_timeout_s" if is_in_step else "startup_timeout_s"
    what = "A step" if is_in_step else "Start-up, a warm-up step or the profiler"
    rank, whereabouts = find_culprit(stacks, job.ranks)
    message = (
        f"{what} took more than cluster.{key}={getattr(job.cluster, key):g}. {whereabouts}\n"
        "  Each rank's stack is in its log. If it is only slow, raise that limit."
    )
    for number, stack in stacks.items():
        with suppress(OSError), directory.log_file(number).open("a") as log:
            log.write(f"\nWhen the job hung:\n{stack}")
    by_rank = [stacks.get(number) for number in range(job.ranks)]
    return Failure("timeout", Error(rank, message, by_rank), at=0.0)


def find_culprit(stacks: Mapping[int, str], ranks: int) -> tuple[int | None, str]:
    places = {rank: _place(stacks.get(rank, "")) for rank in range(ranks)}
    if mute := [rank for rank, place in places.items() if place is None]:
        return mute[0], f"Rank {mute[0]} does not answer: it is stopped, or stuck in the kernel."
    busy = [rank for rank, place in places.items() if not _WAITING.search(str(place))]
    if len(busy) == ranks > 1:
        return None, f"No rank is waiting for another; rank 0 is at {places[0]}."
    counts = Counter(places.values())
    apart = [rank for rank, place in places.items() if counts[place] == 1]
    if suspects := busy or (apart if len(apart) == 1 else []):
        return suspects[0], f"Rank {suspects[0]} is at {places[suspects[0]]}."
    return None, "Every rank is waiting: suspect the network, or collectives in different orders."


def _place(stack: str) -> str | None:
    """The innermost frame of the main thread, which faulthandler prints last."""
    frame = _FRAME.search(stack.rpartition("(most recent call first)")[2])
    return f"{frame['file']}:{frame['line']}, in {frame['function']}" if frame else None
