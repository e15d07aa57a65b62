"""List past runs, newest first: their date, command, commit, status and main figure."""

import re
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from expbench.cli.output import add_output_flags, write_output
from expbench.listing.report import as_json, runs_document
from expbench.listing.runs import DEFAULT_FOLDER, Run, read_runs, run_folders
from expbench.results.units import counted
from expbench.sweep.exits import OK

_KINDS = ("run", "sweep", "ab", "tune", "calibrate", "watch")
_STATUSES = (
    *("ok", "failed", "oom", "timeout", "mismatch", "cancelled", "damaged"),
    *("running", "submitted", "interrupted", "starting", "killed", "ended"),
)
_SECONDS = {"m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def list_runs(argv: Sequence[str]) -> int:
    parser = ArgumentParser(prog="expbench list", description=__doc__)
    default = f"by default {DEFAULT_FOLDER}, and the runs directly in this folder"
    parser.add_argument("folder", metavar="DIR", type=Path, nargs="?", help=default)
    parser.add_argument(
        "--status",
        nargs="+",
        choices=_STATUSES,
        type=str.lower,
        metavar="STATUS",
        help=", ".join(_STATUSES),
    )
    parser.add_argument(
        "--kind", nargs="+", choices=_KINDS, type=str.lower, metavar="KIND", help=", ".join(_KINDS)
    )
    when = "a date such as 2027-01-31, or an age such as 12h, 3d or 2w"
    parser.add_argument("--since", metavar="WHEN", type=_parse_time, help=when)
    parser.add_argument("--until", metavar="WHEN", type=_parse_time, help="started before this")
    parser.add_argument("--commit", metavar="HASH", type=str.lower, help="or its beginning")
    parser.add_argument("--grep", metavar="TEXT", type=str.lower, help="in the command or folder")
    parser.add_argument("--limit", "-n", metavar="N", type=_parse_count, help="only the newest N")
    add_output_flags(parser)
    args = parser.parse_args(argv)

    runs, problems = read_runs(run_folders(args.folder))
    shown = [run for run in runs if _matches(run, args)][: args.limit]
    remarks = []
    if not runs:
        where = args.folder or f"{DEFAULT_FOLDER}, or directly in this folder"
        remarks.append(f"There are no runs in {where}.")
    elif len(shown) < len(runs):
        remarks.append(f"That is {len(shown):,} of {counted(len(runs), 'run')}.")
    write_output(args, runs_document(shown, remarks, problems), as_json(shown))
    return OK


def _matches(run: Run, args: Namespace) -> bool:
    return (
        (not args.status or run.status in args.status)
        and (not args.kind or run.kind in args.kind)
        and (args.since is None or run.started_at >= args.since)
        and (args.until is None or run.started_at < args.until)
        and (not args.commit or (run.commit or "").startswith(args.commit))
        and (not args.grep or args.grep in f"{run.command}\n{run.folder}".lower())
    )


def _parse_time(text: str) -> float:
    if age := re.fullmatch(r"(\d+(?:\.\d+)?)([mhdw])", text.lower()):
        return time.time() - float(age[1]) * _SECONDS[age[2]]
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        raise ArgumentTypeError(f"{text} is no date or age: write 2027-01-31, 12h or 3d") from None


def _parse_count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise ArgumentTypeError(f"{text} would show nothing: give 1 or more")
    return int(text)
