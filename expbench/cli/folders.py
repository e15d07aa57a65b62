"""The commands that take the folder of a run or a sweep."""

import shlex
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from expbench.cli.status import INTERRUPTED, OK, exit_status
from expbench.report.progress import Progress
from expbench.report.table import print_results, print_status
from expbench.report.wording import counted
from expbench.results.schema import FINISHED
from expbench.sweep import manage


def status(argv: Sequence[str]) -> int:
    folder = _folder("status", "Show how far each job has got.", argv)
    standing = manage.look_at(folder)
    results = [planned.result() for planned in standing.jobs]
    print_status(results, standing.in_slurm)
    counts = Counter(result.status for result in results)
    print(", ".join(f"{count} {status}" for status, count in counts.items()) + ".")
    if standing.has_driver:
        print("A driver is working on them.")
    elif not standing.in_slurm and counts.keys() - FINISHED:
        print(f"Nothing is running. To finish: expbench resume {shlex.quote(str(folder))}")
    return OK


def report(argv: Sequence[str]) -> int:
    folder = _folder("report", "Show the results that are on disk.", argv)
    print_results([planned.result() for planned in manage.look_at(folder).jobs], folder)
    return OK


def resume(argv: Sequence[str]) -> int:
    folder = _folder("resume", "Run again the jobs that are neither ok nor skipped.", argv)
    outcome = OK
    try:
        manage.resume(folder, Progress())
    except KeyboardInterrupt:
        outcome = INTERRUPTED
    results = [planned.result() for planned in manage.look_at(folder).jobs]
    print_results(results, folder)
    return outcome or exit_status(results)


def cancel(argv: Sequence[str]) -> int:
    stopped = manage.cancel(_folder("cancel", "Stop the jobs that are queued or running.", argv))
    print(f"Cancelled {counted(len(stopped), 'job')}." if stopped else "No job was left to cancel.")
    return OK


def _folder(command: str, description: str, argv: Sequence[str]) -> Path:
    parser = ArgumentParser(prog=f"expbench {command}", description=description)
    parser.add_argument("folder", metavar="DIR", type=Path, help="of a run or a sweep")
    return parser.parse_args(argv).folder
