"""Checking a cluster before spending time on it: a job of one all-reduce."""

from argparse import ArgumentParser
from collections.abc import Sequence

from expbench.cli.exits import exit_status
from expbench.config.compose import Composer
from expbench.config.errors import ConfigError
from expbench.report.progress import Progress
from expbench.report.table import print_nodes
from expbench.sweep.command import Command

_CHECK = {
    "task": "collectives",
    "collectives.ops": "[all_reduce]",
    "collectives.sizes_mb": "[4]",
    "repeats": "1",
}


def doctor(argv: Sequence[str]) -> int:
    parser = ArgumentParser(
        prog="expbench doctor",
        description="Start the ranks, do one all-reduce, and show what each node has.",
    )
    parser.add_argument("overrides", nargs="*", help="as for a job: cluster=slurm world_size=16")
    parser.add_argument("--config-dir", "-cd", help="a folder of options of your own")
    args = parser.parse_intermixed_args(argv)
    given = {override.partition("=")[0] for override in args.overrides}
    ours = [f"{key}={value}" for key, value in _CHECK.items() if key not in given]
    command = Command(Composer(config_dir=args.config_dir), [*args.overrides, *ours], Progress())
    if command.lists_several_values():
        raise ConfigError("doctor checks one set-up at a time: give each key one value.")
    command.execute(multirun=False)
    for result in command.results():
        print_nodes(result)
    return exit_status(command.results())
