"""The commands that take the folder of a run or a sweep."""

import shlex
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from expbench.listing.report import runs_document
from expbench.listing.runs import read_runs, run_folders
from expbench.report.document import Document
from expbench.report.terminal import show
from expbench.report.wandb import require_wandb
from expbench.results.manifest import RootDirectory
from expbench.results.units import counted
from expbench.sweep import manage
from expbench.sweep.exits import INTERRUPTED, OK
from expbench.sweep.kind import kind_of
from expbench.sweep.progress import Progress
from expbench.sweep.report.status import status_document


def status(argv: Sequence[str]) -> int:
    folder = _parser("status", "Show how far each job has got.").parse_args(argv).folder
    if document := _runs_below(folder) or manage.kind_above(folder).own_status():
        show(document)
        return OK
    state = manage.inspect_folder(folder)
    results = [planned.result() for planned in state.jobs]
    remarks = []
    if standing := state.kind.standing():
        remarks.append(standing)
    elif not results:
        remarks.append("Nothing has been launched.")
    if state.has_driver:
        remarks.append("A driver is working on them.")
    elif not state.in_slurm and not state.kind.is_finished(results):
        remarks.append(f"Nothing is running. To finish: expbench resume {shlex.quote(str(folder))}")
    show(status_document(results, state.in_slurm, remarks))
    return OK


def report(argv: Sequence[str]) -> int:
    parser = _parser("report", "Rebuild the table, summary.csv and report.html from the disk.")
    parser.add_argument("--wandb", metavar="PROJECT", help="also send them to Weights & Biases")
    args = parser.parse_args(argv)
    if args.wandb:
        require_wandb()
    manage.sync_with_slurm(args.folder)
    together = f"All their jobs are in {args.folder / 'report.html'}, and in summary.csv beside it."
    kind_of(RootDirectory(args.folder)).report(args.wandb, _runs_below(args.folder, together))
    return OK


def resume(argv: Sequence[str]) -> int:
    parser = _parser("resume", "Run the missing launches of jobs that are neither ok nor skipped.")
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        help="repeats=, margin_pct= or budget_s=, to add launches to finished jobs or a search",
    )
    args = parser.parse_args(argv)
    folder, outcome, progress = args.folder, OK, Progress()
    try:
        manage.resume(folder, progress, args.overrides)
    except KeyboardInterrupt:
        outcome = INTERRUPTED
    state = manage.inspect_folder(folder)
    results = [planned.result() for planned in state.jobs]
    show(state.kind.document(results, folder, progress.explained))
    if not outcome:
        state.kind.after_resume(has_changes=bool(args.overrides))
    return outcome or state.kind.exit_status(results)


def cancel(argv: Sequence[str]) -> int:
    args = _parser("cancel", "Stop the jobs that are queued or running.").parse_args(argv)
    stopped = manage.cancel(args.folder)
    print(f"Cancelled {counted(len(stopped), 'job')}." if stopped else "No job was left to cancel.")
    return OK


def _runs_below(folder: Path, *remarks: str) -> Document | None:
    """The list of the runs in a folder that is not itself one."""
    if not folder.is_dir() or RootDirectory(folder).has_manifest:
        return None
    runs, problems = read_runs(run_folders(folder))
    advice = f"This folder holds {counted(len(runs), 'run')}. For one's jobs, name its folder."
    return runs_document(runs, [advice, *remarks], problems) if runs else None


def _parser(command: str, description: str) -> ArgumentParser:
    parser = ArgumentParser(prog=f"expbench {command}", description=description)
    parser.add_argument("folder", metavar="DIR", type=Path, help="the folder of a run or a sweep")
    return parser
