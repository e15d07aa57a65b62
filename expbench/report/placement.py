"""Why a ranking may not be fair: where, and beside what, its jobs ran."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from expbench.results.schema import Result

_JOBS_NAMED = 6


def placement_notes(results: Sequence[Result]) -> Iterator[str]:
    places = {
        result.name: [node.name for node in result.environment.nodes]
        for result in results
        if result.status == "ok" and result.environment and result.environment.nodes
    }
    widest = max(places.values(), key=len, default=[])
    if any(nodes != widest[: len(nodes)] for nodes in places.values()):
        listing = [f"job {name}: {','.join(nodes)}" for name, nodes in places.items()]
        yield (
            f"These jobs ran on different nodes ({_some(listing, '; ')}), which may differ in "
            "speed. On Slurm, cluster.allocation=sweep runs them all on one set."
        )
    if neighbours := _side_by_side(results):
        yield (
            f"Jobs {_some(neighbours, ', ')} shared a node while they were timed, and may have "
            "slowed each other. Use cluster.exclusive=true or cluster.allocation=sweep."
        )


def _side_by_side(results: Sequence[Result]) -> list[str]:
    stays = defaultdict(list)
    for result in results:
        for node in result.environment.nodes if result.environment else ():
            for launch in result.launches:
                end = launch.started_at + sum(launch.step_ms) / 1000
                stays[node.name].append((launch.started_at, end, result.name))
    names = set()
    for on_node in stays.values():
        busy_until, holder = 0.0, ""
        for start, end, name in sorted(on_node):
            if start < busy_until and name != holder:
                names |= {name, holder}
            busy_until, holder = max((busy_until, holder), (end, name))
    return [result.name for result in results if result.name in names]


def _some(items: Sequence[str], between: str) -> str:
    return between.join([*items[:_JOBS_NAMED], *["..."] * (len(items) > _JOBS_NAMED)])
