"""The conclusion of a sweep, in sentences: which job is fastest, and by how much."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from expbench.compare.parts import extra_time
from expbench.compare.ranking import Ranking, rankings
from expbench.compare.revisions import histories
from expbench.compare.work import common_unit, time_ratio
from expbench.diagnose.shares import describe_shares
from expbench.report.document import Answer, Block, Lines, PageOnly, TextOnly
from expbench.results.collection import label, setting, varying_keys
from expbench.results.schema import Result
from expbench.results.units import counted, figure
from expbench.sweep.report.notes import MAX_NOTES
from expbench.sweep.report.wording import (
    describe_revision,
    describe_workload,
    job_name,
    percent_range,
)

_MAX_TIES_LISTED = 8
_LARGE_LEAD = 2  # from here on, a ratio reads better than a percentage
_EXPLAINED_GAP = 0.02
_OVERLAP = "The jobs' own intervals overlap, but that of a lead is narrower than their sum"
_PAIRED = "it compares launches of the same round, which cancels the machine's drift"
_NOT_TRACED = ", but its traced steps did not: raise profiler.steps to see why"


@dataclass
class Conclusion:
    ranking: Ranking
    workload: str
    headline: str
    lines: list[str]
    extra_times: dict[str, str]  # for each slower job, where its extra time went


def conclusions(results: Sequence[Result]) -> list[Conclusion]:
    found, keys = rankings(results), varying_keys(results)
    between_rankings = varying_keys([ranking.best for ranking in found])
    return [_conclusion(ranking, keys, between_rankings) for ranking in found]


def summary(results: Sequence[Result], found: Sequence[Conclusion]) -> Iterator[Block]:
    for each in found:
        yield from _answer(each)
    costs = islice(_loading_costs(results), MAX_NOTES)
    yield Lines(
        [*_different_work([each.ranking for each in found]), *costs, *_history_lines(results)]
    )


def _answer(found: Conclusion) -> Iterator[Block]:
    """Only the page says where each slower job's time went."""
    is_contest = len(found.ranking.jobs) > 1
    topic = f"{'Fastest' if is_contest else 'The only result'} for {found.workload}"
    answer = partial(
        Answer, topic=topic, headline=found.headline, command=found.ranking.best.command
    )
    if is_contest:
        yield TextOnly(lambda: [answer(found.lines)])
    lines = [*found.lines, *islice(found.extra_times.values(), MAX_NOTES)]
    if (more := len(found.extra_times) - MAX_NOTES) > 0:
        lines.append(f"Each job, below, explains {counted(more, 'more slower job')}.")
    yield PageOnly(lambda: [answer(lines)])


def _conclusion(
    ranking: Ranking, keys: Sequence[str], between_rankings: Sequence[str]
) -> Conclusion:
    within = varying_keys(ranking.jobs)
    own = label(ranking.best, [key for key in between_rankings if key not in within])
    workload = describe_workload(ranking.best) + (f" ({own})" if own else "")
    lines = list(_lead_lines(ranking, within))
    if len(by_size := ranking.by_world_size()) > 1 and len(by_size) < len(ranking.jobs):
        rest = [key for key in within if key != "world_size"]
        for ranks, part in by_size.items():
            close = f", not told apart from {_job_list(ties)}" if (ties := part.ties()) else ""
            lines.append(
                f"At world_size={ranks}: {_job_with_speed(ranking, part.best, rest)}{close}."
            )
    headline = _job_with_speed(ranking, ranking.best, within or keys)
    return Conclusion(ranking, workload, headline, lines, dict(_extra_times(ranking, within)))


def _lead_lines(ranking: Ranking, keys: Sequence[str]) -> Iterator[str]:
    if len(ranking.jobs) == 1:
        return
    second = ranking.jobs[1]
    ratio = ranking.lead_over(second)
    is_large = (times := ratio.value) >= _LARGE_LEAD
    lead = f"It is {_times(times)} as fast as" if is_large else f"It is {times - 1:.1%} ahead of"
    lead += f" job {job_name(second, keys)}"
    if ratio.interval and is_large:
        yield "{}; the 95% interval is {} to {}.".format(lead, *map(_times, ratio.interval))
    elif ratio.interval:
        yield f"{lead}; the 95% interval is {percent_range(ratio.interval)}."
    else:
        launches = "one launch" if ratio.launches == 1 else f"{ratio.launches} launches"
        yield f"{lead}; with {launches} there is no interval."
    job, ties = ranking.best.job, ranking.ties()
    verdicts = {ranking.lead_over(other).verdict(job.margin) for other in ties}
    if not ties:
        yield "It is clearly ahead of every other job."
        for other in [x for x in ranking.jobs[1:] if _intervals_overlap(ranking, x)][:1]:
            yield _OVERLAP + (f": {_PAIRED}." if ranking.lead_over(other).is_paired else ".")
    elif job.is_adaptive and verdicts == {"same"}:
        yield f"It is as fast as {_job_list(ties)} to within {job.margin_pct:g}%."
    else:
        more = "budget_s=SECONDS" if job.is_adaptive else "repeats=auto"
        doubt = "It cannot be told apart from"
        if is_large and any(other is second for other in ties):
            doubt = "So few launches cannot prove even that lead, over"
        yield f"{doubt} {_job_list(ties)}: add launches with `expbench resume DIR {more}`."


def _intervals_overlap(ranking: Ranking, other: Result) -> bool:
    best, own = (x.step_ms.relative_error if x.step_ms else None for x in (ranking.best, other))
    if best is None or own is None:
        return False
    return ranking.speed(ranking.best) * (1 - best) <= ranking.speed(other) * (1 + own)


def _extra_times(ranking: Ranking, keys: Sequence[str]) -> Iterator[tuple[str, str]]:
    for job in ranking.jobs[1:]:
        times = ranking.lead_over(job).value
        extra = extra_time(ranking.best, job, ranking.unit)
        if times < 1 + _EXPLAINED_GAP or extra is None:
            continue
        gap = f"{_times(times)} as long" if times >= _LARGE_LEAD else f"{times - 1:.0%} longer"
        where = f". The extra time is {describe_shares(extra)}" if extra else _NOT_TRACED
        yield job.name, f"Job {job_name(job, keys)} takes {gap} for a {ranking.unit}{where}."


def _times(ratio: float) -> str:
    return f"{figure(ratio)}x"


def _different_work(found: Sequence[Ranking]) -> Iterator[str]:
    if len(found) > 1:
        keys = varying_keys([ranking.best for ranking in found])
        within = {key for ranking in found for key in varying_keys(ranking.jobs)}
        named = ", ".join(key for key in keys if key not in within) or "model or inputs"
        verb = "do" if common_unit([ranking.best for ranking in found]) else "may do"
        yield (
            f"Jobs that differ in {named} {verb} different work, so they stand side by side and "
            "are not ranked against each other."
        )


def _loading_costs(results: Sequence[Result]) -> Iterator[str]:
    """Compares each job that loads data with its twin that has data.synthetic=true."""
    keys = [key for key in varying_keys(results) if not key.startswith("data.")]
    timed = [each for each in results if each.status == "ok" and each.phases_ms.data is not None]
    twins = {label(each, keys): each for each in timed if each.job.data.synthetic}
    for result in timed:
        if not result.job.data.synthetic and (twin := twins.get(label(result, keys))):
            ratio = time_ratio(twin, result)
            assert ratio is not None
            ends = [f"{end - 1:+,.0%}" for end in ratio.interval or ()]
            yield (
                f"Loading data changes the step of job {result.name} by {ratio.value - 1:+,.0%}"
                f"{' ({} to {})'.format(*ends) if ends else ''}, against job {twin.name}."
            )


def _history_lines(results: Sequence[Result]) -> Iterator[str]:
    for history in histories(results):
        where = f" with {history.name}" if history.name else ""
        for change in history.changes:
            if change.is_significant and change.ratio.interval:
                yield (
                    f"{change.verdict.capitalize()} at {describe_revision(change.after)}{where}: "
                    f"{change.ratio.value - 1:+.1%} time ({percent_range(change.ratio.interval)}) "
                    f"since {setting(change.before, 'revision')}."
                )
        verdicts = [change.verdict for change in history.changes]
        if count := verdicts.count("inconclusive"):
            yield f"{count} of {len(verdicts)} changes between revisions{where} are not settled."


def _job_with_speed(ranking: Ranking, result: Result, keys: Sequence[str]) -> str:
    rate = f"{figure(ranking.speed(result))} {ranking.speed_unit}"
    if ranking.unit == "step":
        rate = f"{figure(1000 / ranking.speed(result))} ms per step"
    return f"job {job_name(result, keys)}, at {rate}"


def _job_list(results: Sequence[Result]) -> str:
    names = ", ".join(result.name for result in results[:_MAX_TIES_LISTED])
    more = f" and {len(results) - _MAX_TIES_LISTED} more" if len(results) > _MAX_TIES_LISTED else ""
    return f"jobs {names}{more}" if len(results) > 1 else f"job {names}"
