"""Is set-up B faster or slower than A? Both run in short turns, until the answer is settled."""

import shlex
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout

from expbench.ab.command import AbCommand
from expbench.ab.report import ab_document, compare_sides
from expbench.cli.compare import add_gate_flag, gate_status
from expbench.cli.output import add_output_flags, write_output
from expbench.compare.report import comparison_document
from expbench.config.commands import split_command
from expbench.config.errors import ConfigError
from expbench.config.hydra.compose import Composer
from expbench.report.terminal import show
from expbench.sweep.exits import BAD_INPUT, INTERRUPTED, OK, exit_status
from expbench.sweep.progress import Progress


def ab(argv: Sequence[str]) -> int:
    parser = ArgumentParser(prog="expbench ab", description=__doc__)
    parser.add_argument("a", metavar="A", help="its overrides, quoted if there are several or none")
    parser.add_argument("b", metavar="B", help="likewise")
    parser.add_argument("overrides", nargs="*", default=[], help="for both: budget_s=60 model=...")
    parser.add_argument("--config-dir", "-cd", help="a folder with your own config files")
    add_gate_flag(parser)
    add_output_flags(parser, markdown=True)
    own, script = split_command(argv)
    args = parser.parse_intermixed_args(own)

    sides = [_split(name, text) for name, text in (("A", args.a), ("B", args.b))]
    status, progress = OK, Progress()
    with redirect_stdout(sys.stderr) if args.json or args.markdown else nullcontext():
        composer = Composer(config_dir=args.config_dir, command=script)
        command = AbCommand(composer, sides, args.overrides, args.fail_slower, progress)
        try:
            command.execute_pair()
        except KeyboardInterrupt:
            status = INTERRUPTED
        if not (results := command.results()):
            return status
        found = None if status else compare_sides(results, args.fail_slower)
        is_apart = args.json or args.markdown  # standard output then has only the comparison
        show(
            ab_document(results, None if is_apart else found, command.root.path, progress.explained)
        )
    if found is None:
        return status or BAD_INPUT  # a conflict that a rank found
    if is_apart:
        write_output(args, comparison_document(found), found)
    return exit_status(results) or gate_status(found)


def _split(name: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ConfigError(f"Cannot read {name}, {text}: {str(error).lower()}.") from None
