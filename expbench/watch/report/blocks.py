"""The parts that a watched run's status and its report share."""

from collections.abc import Iterator, Mapping

from expbench.report.document import Table
from expbench.results.units import counted, figure, size
from expbench.watch.schema import RankSummary, Speed, WatchAnalysis
from expbench.watch.summary import own_ms

LISTED_RANKS = 16
_PHASES = ("data", "forward", "backward", "optimizer", "communication", "other")


def progress_lines(analysis: WatchAnalysis, speed: Speed, lately: str = "") -> Iterator[str]:
    yield analysis.state.message
    if not analysis.steps:
        return
    done = f"{counted(analysis.steps, 'step')} on {counted(analysis.world_size or 1, 'rank')}"
    if restarts := len(analysis.attempts) - 1:
        done += f", with {counted(restarts, 'restart')}"
    if speed.step_ms is None:
        yield f"{done}."
        return
    rates = {"samples/s": speed.samples_per_s, "tokens/s": speed.tokens_per_s}
    throughput = "".join(f", {figure(rate)} {unit}" for unit, rate in rates.items() if rate)
    yield f"{done}. The median step{lately} takes {figure(speed.step_ms)} ms{throughput}."


def finding_lines(analysis: WatchAnalysis) -> list[str]:
    if analysis.findings:
        return [f"{finding.kind}: {finding.message}" for finding in analysis.findings]
    return ["No fault was found."] if analysis.steps else []


def ranks_table(
    analysis: WatchAnalysis, ranks: list[RankSummary], doing: Mapping[int, str] | None = None
) -> Table:
    """Every rank of a small job. Of a large one, the outliers and the median rank."""
    heading = "rank"
    if len(ranks) > LISTED_RANKS:
        heading, blamed = f"rank (of {len(ranks):,})", {x.rank for x in analysis.findings}
        by_time = sorted(ranks, key=own_ms, reverse=True)
        outliers = [
            *(rank for rank in ranks if rank.rank in blamed),
            *(by_time[len(ranks) // 2], min(ranks, key=lambda rank: rank.steps)),
            max(ranks, key=lambda rank: rank.host_memory_bytes or 0),
            max(ranks, key=lambda rank: rank.device_memory_bytes or 0),
            *by_time[:4],
        ]
        chosen = set(list(dict.fromkeys(rank.rank for rank in outliers))[:LISTED_RANKS])
        ranks = [rank for rank in ranks if rank.rank in chosen]
    texts = {heading: [str(x.rank) for x in ranks], "host": [x.host for x in ranks]}
    if doing:
        texts["now"] = [doing.get(rank.rank, "") for rank in ranks]
    numbers = {
        "steps": [f"{rank.steps:,}" for rank in ranks],
        "step ms": [_ms(rank.step_ms) for rank in ranks],
        **{phase: [_ms(rank.phases_ms.get(phase)) for rank in ranks] for phase in _PHASES},
        "gc": [_ms(rank.gc_ms) for rank in ranks],
        "host memory": [_size(rank.host_memory_bytes) for rank in ranks],
        "device memory": [_size(rank.device_memory_bytes) for rank in ranks],
    }
    if not any(rank.phases_ms.get("communication") for rank in ranks):
        del numbers["communication"]
    numbers = {name: cells for name, cells in numbers.items() if any(cells)}
    rows = list(zip(*texts.values(), *numbers.values(), strict=True))
    return Table(
        "ranks", list(texts), list(numbers), rows, wraps_headings=True, minor_columns=["gc"]
    )


def _ms(value: float | None) -> str:
    return "" if value is None else f"{value:,.1f}"


def _size(count: float | None) -> str:
    return size(int(count)) if count else ""
