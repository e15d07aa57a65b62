"""Reading the files of a job's dumps, in parallel, and keeping little of each."""

import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec

from expbench.config.errors import ConfigError
from expbench.diagnose.hangs.collectives import MAX_RANKS, Collectives
from expbench.diagnose.hangs.dumps import Dump, parse_dump
from expbench.diagnose.hangs.files import PICKLE_START, rank_of
from expbench.results.diagnosis import describe_ranks
from expbench.system.pickles import Unreadable, load_plain_pickle
from expbench.system.untrusted import read_each

MAX_BYTES = 256 << 20  # of one dump
_LISTED_PROBLEMS = 8


def read_dumps(files: Sequence[Path], workers: int) -> tuple[Collectives, list[str]]:
    """Returns the job's collectives, and warnings about the files that were left out."""
    found = defaultdict[tuple[int, bool], list[Dump]](list)  # by rank and backend
    by_rank = defaultdict[int, list[Dump]](list)
    problems = []
    for file, dump in zip(files, read_each(read_dump, files, workers), strict=True):
        rank = rank_of(file)
        if isinstance(dump, Unreadable):
            problems.append(f"{file.name} {dump}.")
        elif rank is None or rank >= MAX_RANKS:
            problems.append(f"{file.name} has no rank in its name: call it rank_3, for rank 3.")
        else:
            # Each rank lists the whole job, so copies would grow with the square of its size.
            dump.members = {name: sys.intern(ranks) for name, ranks in dump.members.items()}
            found[rank, dump.is_gloo].append(dump)
        if rank is not None and rank <= len(files):  # an unreadable file also shows a rank
            by_rank[rank] = []
    if len(problems) > _LISTED_PROBLEMS:
        problems[_LISTED_PROBLEMS:] = [f"And {len(problems) - _LISTED_PROBLEMS:,} more files."]
    if not found:
        raise ConfigError("No flight-recorder dump could be read. " + " ".join(problems))
    warnings = [f"Left out: {problem}" for problem in problems]
    if repeated := {rank for (rank, _), dumps in found.items() if len(dumps) > 1}:
        warnings.append(
            f"There are several dumps of {describe_ranks(sorted(repeated))}, and the newest of "
            "each is used. Keep each job's dumps in a folder of their own."
        )
    for (rank, _), dumps in found.items():
        by_rank[rank].append(max(dumps, key=lambda dump: dump.time_ns))
    return Collectives(by_rank), warnings


def read_dump(file: Path) -> Dump:
    """Call it under `read_each`."""
    if file.stat().st_size > MAX_BYTES:
        raise Unreadable(f"is over the limit of {MAX_BYTES >> 20} MiB for a dump")
    data = file.read_bytes()
    raw = load_plain_pickle(data) if data.startswith(PICKLE_START) else _load_json(data)
    try:
        return parse_dump(raw)
    except ValueError as error:
        reason = str(error)[:200]
        raise Unreadable(f"is not a dump of torch 2.4 or later ({reason})") from None


def _load_json(data: bytes) -> object:
    try:
        return msgspec.json.decode(data.decode(json.detect_encoding(data), errors="replace"))
    except (msgspec.DecodeError, RecursionError):
        raise Unreadable("is cut short, or is neither a pickle nor JSON") from None
