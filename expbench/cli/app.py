"""The Hydra app: one job or a sweep, and Hydra's own flags."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import NoReturn

from expbench.compat.hydra_internals import argument_parser
from expbench.config.commands import split_command
from expbench.config.errors import ConfigError
from expbench.config.hydra.compose import Composer
from expbench.config.hydra.explain import explained
from expbench.sweep.exits import INTERRUPTED, OK, exit_status


def main(argv: Sequence[str]) -> int:
    parser = argument_parser()
    parser.error = _usage_error  # type: ignore[method-assign]
    own, script = split_command(argv)
    args = parser.parse_intermixed_args(own)
    _check_flags(args)
    composer = Composer(args.config_name, args.config_path, args.config_dir, command=script)
    if args.help or args.hydra_help or args.cfg or args.info or args.shell_completion:
        _print_info(composer, parser, args)
        return OK
    return _run(composer, args)


def _run(composer: Composer, args: Namespace) -> int:
    from expbench.report.terminal import show
    from expbench.sweep.command import Command
    from expbench.sweep.progress import Progress
    from expbench.sweep.report.document import sweep_document

    progress = Progress()
    command, status = Command(composer, args.overrides, progress), OK
    try:
        command.execute(args.multirun)
    except KeyboardInterrupt:
        status = INTERRUPTED
    if results := command.results():
        show(sweep_document(results, command.root.path, progress.explained))
    return status or exit_status(results)


def _print_info(composer: Composer, parser: ArgumentParser, args: Namespace) -> None:
    """Handles the Hydra flags that print information instead of running a job."""
    hydra, name = composer.hydra, composer.config_name
    shown = [f"script.command={json.dumps(composer.command)}"] if composer.command else []
    overrides = composer.expand_shorthands([*args.overrides, *shown])
    with explained():
        if args.help:
            hydra.app_help(name, parser, args)
        elif args.hydra_help:
            hydra.hydra_help(name, parser, args)
        elif args.cfg:
            hydra.show_cfg(name, overrides, args.cfg, args.package, args.resolve)
        elif args.info:
            hydra.show_info(args.info, name, overrides)
        else:
            hydra.shell_completion(name, args.overrides)


def _check_flags(args: Namespace) -> None:
    if sum(map(bool, (args.run, args.multirun, args.cfg, args.info, args.shell_completion))) > 1:
        _usage_error("give only one of --run, --multirun, --cfg, --info and --shell-completion")
    if (args.resolve or args.package) and not (args.cfg or args.help):
        _usage_error("--resolve and --package go with --cfg")
    if args.experimental_rerun:
        _usage_error("no pickle is kept: rerun a job with --config-dir RUN_DIR --config-name job")


def _usage_error(message: str) -> NoReturn:
    raise ConfigError(f"{message}. See `expbench --help`.")
