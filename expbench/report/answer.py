"""The answer to a sweep, in sentences."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from expbench.analysis.ranking import Contest, contests, speed
from expbench.report.units import figure
from expbench.report.wording import describe_workload
from expbench.results.collection import label, varying_keys
from expbench.results.schema import Result

_TIES_NAMED = 8


@dataclass
class Answer:
    contest: Contest
    workload: str
    headline: str
    lines: list[str]


def answers(results: Sequence[Result]) -> list[Answer]:
    found, keys = contests(results), varying_keys(results)
    apart = varying_keys([contest.best for contest in found])
    return [_answer(contest, keys, apart) for contest in found]


def _answer(contest: Contest, keys: Sequence[str], between_contests: Sequence[str]) -> Answer:
    within = varying_keys(contest.jobs)
    own = label(contest.best, [key for key in between_contests if key not in within])
    workload = describe_workload(contest.best) + (f" ({own})" if own else "")
    lines = list(_standing(contest, within))
    if len(by_size := contest.by_world_size()) > 1 and len(by_size) < len(contest.jobs):
        rest = [key for key in within if key != "world_size"]
        for ranks, part in by_size.items():
            close = f", not told apart from {_jobs(ties)}" if (ties := part.ties()) else ""
            lines.append(f"At world_size={ranks}: {_named(part.best, rest)}{close}.")
    return Answer(contest, workload, _named(contest.best, within or keys), lines)


def _standing(contest: Contest, keys: Sequence[str]) -> Iterator[str]:
    if len(contest.jobs) == 1:
        return
    second = contest.jobs[1]
    lead = f"It is {speed(contest.best) / speed(second) - 1:.1%} ahead of job {second.name}"
    lead += f" ({label(second, keys)})" if keys else ""
    if interval := contest.lead_over(second).interval:
        low, high = (end - 1 for end in interval)
        yield f"{lead}; the 95% interval is {low:+.1%} to {high:+,.1%}."
    else:
        yield f"{lead}; with one launch there is no interval."
    if ties := contest.ties():
        repeats = max(3, 2 * contest.best.config["repeats"])
        yield f"It cannot be told apart from {_jobs(ties)}: try repeats={repeats}."
    else:
        yield "It is clearly ahead of every other job."


def _named(result: Result, keys: Sequence[str]) -> str:
    settings = f" ({label(result, keys)})" if keys else ""
    return f"job {result.name}{settings}, at {figure(speed(result))} samples/s"


def _jobs(results: Sequence[Result]) -> str:
    names = ", ".join(result.name for result in results[:_TIES_NAMED])
    more = f" and {len(results) - _TIES_NAMED} more" if len(results) > _TIES_NAMED else ""
    return f"job{'s' * (len(results) > 1)} {names}{more}"
