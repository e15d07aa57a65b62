"""The hangs that ranks have recorded. diagnose/hangs names their culprits."""

import re
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from expbench.diagnose.hangs.collectives import Collectives
from expbench.diagnose.hangs.hang import Hang
from expbench.diagnose.hangs.reading import read_dump
from expbench.diagnose.hangs.rule import find_hang
from expbench.results.diagnosis import describe_ranks
from expbench.results.units import duration
from expbench.system.pickles import Unreadable
from expbench.system.untrusted import read_each
from expbench.watch import layout
from expbench.watch.reading.processes import Event, Process
from expbench.watch.reading.run import Attempt
from expbench.watch.schema import Stack, WatchFinding

_MAX_STACK = 1 << 16  # characters
_SILENT_S = 3 * layout.ALIVE_EVERY_S
_VARYING = re.compile(r" 0x[0-9a-f]+|^Timeout \(.*\n")  # threads' ids, and faulthandler's heading


@dataclass
class Episode:
    """One time that the ranks of an attempt made no progress."""

    attempt: Attempt
    step: int  # of the attempt
    stacks: dict[int, Path]  # by rank; a flight recorder's dump lies beside each
    seconds: float | None  # so far, unless it is over
    is_over: bool


def find_episodes(folder: Path, attempt: Attempt) -> list[Episode]:
    """The earliest first. Only the last may be unresolved."""
    groups = list[dict[Process, Event]]()
    events = [(event, each) for each in attempt.ranks.values() for event in each.all("hang")]
    began = -2
    for event, process in sorted(events, key=lambda each: each[0]["step"]):
        if event["step"] > began + 1:  # a rank may be one step ahead of those that it waits for
            began = event["step"]
            groups.append({})
        groups[-1][process] = event
    episodes = [_episode(folder, attempt, group) for group in groups]
    if silent := _stacks_without_events(folder, attempt):
        if not episodes or episodes[-1].is_over:
            step = min(attempt.ranks[rank].steps for rank in silent)
            episodes.append(Episode(attempt, step, {}, None, is_over=False))
        episodes[-1].stacks = silent | episodes[-1].stacks
    return [each for each in episodes if each.is_over or not _may_be_working(each)]


def _episode(folder: Path, attempt: Attempt, group: dict[Process, Event]) -> Episode:
    stacks, seconds, resolved = {}, [], 0
    for process, event in group.items():
        if event["stacks"]:
            stacks[process.rank] = folder / layout.HANGS / Path(event["stacks"]).name
        later = process.events[process.events.index(event) :]
        end = next((each for each in later if each["kind"] == "hang_resolved"), None)
        seconds.append(end["seconds"] if end else process.last_seen_at - event["since"])
        # A collective that times out also ends the wait.
        resolved += process.steps > event["step"] or bool(end and not process.last("error"))
    step = min(event["step"] for event in group.values())
    return Episode(attempt, step, stacks, max(seconds), is_over=resolved == len(group))


def _stacks_without_events(folder: Path, attempt: Attempt) -> dict[int, Path]:
    """Of ranks that hold the GIL, and so have written nothing since."""
    by_id, found = {process.id: process for process in attempt.ranks.values()}, {}
    for file in (folder / layout.HANGS).glob("*.txt"):
        process = by_id.get(file.stem.rpartition("-")[0])
        if process is None or process.has_exited or not (status := file.stat()).st_size:
            continue
        is_named = any(file.name == Path(x["stacks"] or "").name for x in process.all("hang"))
        if not is_named and status.st_mtime > (process.heard_at or 0):
            found[process.rank] = file
    return found


def _unheard(episode: Episode) -> list[Process]:
    """The ranks without a stack whose heartbeat goes on, so that are neither stopped nor dead."""
    ranks = episode.attempt.ranks.values()
    newest = max(process.heard_at or 0 for process in ranks)
    return [
        process
        for process in ranks
        if process.rank not in episode.stacks
        and not process.has_exited
        and process.alive
        and newest - (process.heard_at or 0) < min(_SILENT_S, (episode.seconds or _SILENT_S) / 2)
    ]


def _may_be_working(episode: Episode) -> bool:
    """The others may wait for a rank that evaluates, or that is about to save its stack."""
    return any(
        not each.alive or each.alive["at"] - each.alive["progress_at"] < (episode.seconds or 0) / 2
        for each in _unheard(episode)
    ) or (bool(_unheard(episode)) and _is_recent(episode))


def _is_recent(episode: Episode) -> bool:
    times = [file.stat().st_mtime for file in episode.stacks.values() if file.exists()]
    return time.time() - min(times, default=0) < _SILENT_S


def diagnose_episode(episode: Episode, workers: int) -> tuple[Hang, list[Stack]]:
    attempt = episode.attempt
    stacks = {rank: _read_stack(file) for rank, file in episode.stacks.items()}
    files = {rank: file.with_suffix(".pickle") for rank, file in episode.stacks.items()}
    files = {rank: file for rank, file in files.items() if file.is_file()}
    dumps = zip(files, read_each(read_dump, list(files.values()), workers), strict=True)
    job = Collectives(
        {rank: [dump] for rank, dump in dumps if not isinstance(dump, Unreadable)},
        attempt.world_size,
    )
    # The rule blames a rank without a stack, which is wrong if that rank was never recorded.
    is_complete = not attempt.missing_ranks and (episode.is_over or not _unheard(episode))
    hang = find_hang(job, stacks if is_complete else None, (), not attempt.lead.is_on_cpu)
    ranks = (attempt.ranks.get(rank) for rank in hang.culprit_ranks)
    gone = [each.rank for each in ranks if each and each.has_exited and each.rank not in stacks]
    if gone and not episode.is_over:
        hang.message = f"{describe_ranks(gone).capitalize()} exited, and the others still wait."
    return hang, _grouped(stacks, hang.culprit_ranks)


def hang_finding(episode: Episode, hang: Hang) -> WatchFinding:
    step = episode.attempt.first_step + episode.step
    at_least = "" if episode.is_over else "at least "
    lasted = f" for {at_least}{duration(episode.seconds)}" if episode.seconds else ""
    what = (
        f"The job hung in step {step:,}{lasted}{', and then went on' if episode.is_over else ''}."
    )
    return WatchFinding(
        kind="hang",
        message=f"{what} {' '.join(hang.message.split())}",
        rank=hang.rank,
        ranks=hang.culprit_ranks,
        step=step,
        last_step=step if episode.is_over else None,
        lost_s=episode.seconds,
    )


def _read_stack(file: Path) -> str:
    return file.read_text(errors="replace")[-_MAX_STACK:].strip() if file.is_file() else ""


def _grouped(stacks: dict[int, str], culprits: list[int]) -> list[Stack]:
    ranks_by_text = defaultdict[str, list[int]](list)
    for rank, text in sorted(stacks.items()):
        if text:
            *others, main = _VARYING.sub("", text).split("\n\n")
            # The recorder's own threads say nothing about the job, and differ between ranks.
            others = [x for x in others if "/watch/recorder/" not in x.rpartition("\n")[2]]
            ranks_by_text["\n\n".join([*others, main])].append(rank)
    grouped = (Stack(ranks, text) for text, ranks in ranks_by_text.items())
    return sorted(grouped, key=lambda stack: set(culprits).isdisjoint(stack.ranks))
