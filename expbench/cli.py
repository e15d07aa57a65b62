"""The command line."""

import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from importlib import metadata
from types import FrameType
from typing import NoReturn

from hydra._internal.utils import get_args_parser

from expbench.config.compose import Composer
from expbench.config.errors import ConfigError
from expbench.config.explain import explained

OK, JOB_FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main(argv: Sequence[str] | None = None) -> int:
    for number in _STOP_SIGNALS:
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except ConfigError as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        print(f"expbench: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except OSError as error:
        print(f"expbench: {error}", file=sys.stderr)
        return JOB_FAILED


def _dispatch(argv: Sequence[str]) -> int:
    if "--version" in argv:
        print(f"expbench {metadata.version('expbench')}")
        return OK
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
    from expbench.results.schema import FAILURES
    from expbench.sweep.command import Command

    command, status = Command(composer, args.overrides, Progress()), OK
    try:
        command.execute(args.multirun)
    except KeyboardInterrupt:
        status = INTERRUPTED
    if (results := command.results()) and command.directory:
        print_results(results, command.directory)
    if results and all(result.status == "skipped" for result in results):
        return BAD_INPUT  # for reasons that only the built models could show
    return status or (JOB_FAILED if any(r.status in FAILURES for r in results) else OK)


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


def _interrupt(number: int, frame: FrameType | None) -> NoReturn:
    for each in _STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
        signal.signal(each, signal.SIG_IGN)
    raise KeyboardInterrupt
