"""Write a job as plain PyTorch: a script for torchrun, or the changes to your own script."""

import shlex
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from expbench.export.command import export_job
from expbench.sweep.exits import OK


def export(argv: Sequence[str]) -> int:
    parser = ArgumentParser(prog="expbench export", description=__doc__)
    parser.add_argument("folder", metavar="DIR", type=Path, help="one job's folder, or a search's")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="a .py file")
    args = parser.parse_args(argv)
    exported = export_job(args.folder, args.output)
    print(f"Wrote {args.output}. To run it:", *exported.commands, sep="\n  ")
    if exported.sbatch:
        submit = f"sbatch {shlex.quote(str(exported.sbatch))}"
        print(f"Wrote {exported.sbatch}. To submit it:", submit, sep="\n  ")
    if exported.edits:
        print("To make the changes in your own code instead:", *exported.edits, sep="\n  ")
    for note in exported.notes:
        print(f"note: {note}")
    return OK
