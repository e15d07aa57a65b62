"""The command line. Each command imports only what it needs, to keep start-up fast."""

import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from expbench.config.errors import ConfigError, is_disk_full
from expbench.sweep.exits import BAD_INPUT, INTERRUPTED, JOB_FAILED, OK
from expbench.sweep.signals import interrupt_on_signals
from expbench.system.startup import collect_rarely

# Each subcommand's module in this package, and its function there.
_SUBCOMMANDS = {
    "list": "runs:list_runs",
    **{name: f"folders:{name}" for name in ("report", "status", "resume", "cancel")},
    **{name: f"{name}:{name}" for name in ("doctor", "analyze", "compare", "ab", "predict")},
    **{name: f"{name}:{name}" for name in ("calibrate", "tune", "export", "watch")},
    "trace": "watch:trace",
}
_MEASURE = "To measure a command, put `--` before it: expbench -- python train.py"
_OTHER_NAMES = {"ls": "list", "runs": "list", "diff": "compare", "stop": "cancel"}
_TAKE_OVERRIDES = {"doctor", "ab", "predict", "calibrate", "tune"}


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours
        argv = sys.argv[1:]
        collect_rarely()
    if list(argv[:1]) != ["watch"]:  # a watched command must inherit the signals that are ignored
        interrupt_on_signals()
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed, as by `>&-`
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the locale may not encode ± or non-ASCII names
    try:
        return _dispatch(argv)
    except ConfigError as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        _print_error(str(error))
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except OSError as error:
        if is_disk_full(error):
            _print_error(
                f"The disk is full, so {error.filename or 'a file'} could not be written. Finished "
                "results are safe: free some space, then run `expbench resume`."
            )
        elif not isinstance(error, BrokenPipeError):
            _print_error(str(error))
        return JOB_FAILED


def _dispatch(argv: Sequence[str]) -> int:
    first = argv[0] if argv else ""
    if first in _SUBCOMMANDS:
        module, _, function = _SUBCOMMANDS[first].partition(":")
        return getattr(import_module(f"expbench.cli.{module}"), function)(argv[1:])
    if first and "=" not in first and first[0] not in "-+~":  # so it is no override and no flag
        raise ConfigError(f"{first} is not a command. {_what_was_meant(first)}")
    own = argv[: argv.index("--")] if "--" in argv else argv
    if {"-sc", "--shell-completion"} & set(own) and "COMP_LINE" in os.environ:
        typed = os.environ["COMP_LINE"].split(" ")[1:]
        if len(typed) > 1 and typed[0] in _SUBCOMMANDS.keys() - _TAKE_OVERRIDES:
            return OK  # the shell then offers paths
        if len(typed) == 1:
            print(*(f"{name} " for name in _SUBCOMMANDS if name.startswith(typed[0])), end="")
    if "--version" in own:
        from importlib import metadata

        print(f"expbench {metadata.version('expbench')}")
        return OK
    return import_module("expbench.cli.app").main(argv)


def _what_was_meant(word: str) -> str:
    from difflib import get_close_matches

    name = Path(word).name.lower()
    if name in ("help", "version"):
        return f"Did you mean `expbench --{name}`?"
    if name.startswith(("python", "torchrun", "accelerate")) or name.endswith((".py", ".sh")):
        return _MEASURE
    names = {**{name: name for name in _SUBCOMMANDS}, **_OTHER_NAMES}
    if close := get_close_matches(name, names, n=1) if name != "run" else None:
        return f"Did you mean `expbench {names[close[0]]}`?"
    return f"A setting is written KEY=VALUE, and `expbench --help` lists the commands. {_MEASURE}"


def _print_error(text: str) -> None:
    with suppress(OSError):
        print(f"expbench: {text}", file=sys.stderr)
