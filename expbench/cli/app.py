"""The Hydra app: one job or a sweep, and Hydra's own flags."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import NoReturn

from hydra._internal.utils import get_args_parser

from expbench.cli.exits import INTERRUPTED, OK, exit_status
from expbench.config.compose import Composer
from expbench.config.errors import ConfigError
from expbench.config.explain import explained


def main(argv: Sequence[str]) -> int:
    parser = get_args_parser()
    parser.error = _refuse  # type: ignore[method-assign]
    args = parser.parse_intermixed_args(argv)
    _check_flags(args)
    composer = Composer(args.config_name, args.config_path, args.config_dir)
    if args.help or args.hydra_help or args.cfg or args.info or args.shell_completion:
        _inform(composer, parser, args)
        return OK
    return _run(composer, args)


def _run(composer: Composer, args: Namespace) -> int:
    from expbench.report.progress import Progress
    from expbench.report.table import print_results
    from expbench.sweep.command import Command

    command, status = Command(composer, args.overrides, Progress()), OK
    try:
        command.execute(args.multirun)
    except KeyboardInterrupt:
        status = INTERRUPTED
    if results := command.results():
        print_results(results, command.root.path)
    return status or exit_status(results)


def _inform(composer: Composer, parser: ArgumentParser, args: Namespace) -> None:
    """Hydra's flags that print something and run nothing."""
    hydra, name = composer.hydra, composer.config_name
    with explained():
        if args.help:
            hydra.app_help(name, parser, args)
        elif args.hydra_help:
            hydra.hydra_help(name, parser, args)
        elif args.cfg:
            hydra.show_cfg(name, args.overrides, args.cfg, args.package, args.resolve)
        elif args.info:
            hydra.show_info(args.info, name, args.overrides)
        else:
            hydra.shell_completion(name, args.overrides)


def _check_flags(args: Namespace) -> None:
    if sum(map(bool, (args.run, args.multirun, args.cfg, args.info, args.shell_completion))) > 1:
        _refuse("give only one of --run, --multirun, --cfg, --info and --shell-completion")
    if (args.resolve or args.package) and not (args.cfg or args.help):
        _refuse("--resolve and --package go with --cfg")
    if args.experimental_rerun:
        _refuse("no pickle is kept: rerun a job with --config-dir RUN_DIR --config-name job")


def _refuse(message: str) -> NoReturn:
    raise ConfigError(f"{message}. See `expbench --help`.")
