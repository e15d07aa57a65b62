"""Is B faster or slower than A? Each is a run, a sweep, a trace or a memory snapshot."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path

from expbench.cli.output import add_output_flags, write_output
from expbench.cli.traces import add_workers_flag, reading_traces
from expbench.compare import comparison
from expbench.compare.report import comparison_document
from expbench.config.errors import ConfigError
from expbench.diagnose.memory.files import find_snapshots
from expbench.results.collection import load
from expbench.results.manifest import WATCH_MANIFEST
from expbench.sweep.exits import JOB_FAILED, OK, UNDECIDED

_DEFAULT_MARGIN = 0.05


def compare(argv: Sequence[str]) -> int:
    parser = ArgumentParser(prog="expbench compare", description=__doc__)
    parser.add_argument("a", metavar="A", type=Path)
    parser.add_argument("b", metavar="B", type=Path)
    parser.add_argument(
        "--margin",
        metavar="PERCENT",
        type=_parse_percent,
        help="treat smaller differences as no change (default: 5)",
    )
    add_gate_flag(parser)
    add_output_flags(parser, markdown=True, html=True)
    add_workers_flag(parser)
    args = parser.parse_args(argv)
    if find_snapshots(args.a) or find_snapshots(args.b):
        return _compare_snapshots(args)
    if _is_trace(args.a) or _is_trace(args.b):
        return _compare_traces(args)
    if args.html or args.workers:
        raise ConfigError(
            "--html and --workers are for traces: name the traces/ folders of two jobs."
        )

    margin = args.margin
    if margin is None:
        limit = args.fail_slower
        margin = _DEFAULT_MARGIN if limit is None else min(_DEFAULT_MARGIN, limit)
    found = comparison.compare(load(args.a), load(args.b), margin)
    if args.fail_slower is not None:
        comparison.apply_gate(found, args.fail_slower)
    write_output(args, comparison_document(found), found)
    return gate_status(found)


def _title(a: Path, b: Path) -> str:
    """Their paths from the folder in which they differ, since both may be called `traces`."""
    a, b = a.resolve(), b.resolve()
    shared = a.parent if a == b else Path(os.path.commonpath([a.parent, b.parent]))
    names = a.relative_to(shared), b.relative_to(shared)
    if all(name.parts[0].isdecimal() for name in names):  # two jobs of a sweep
        names = shared.name / names[0], shared.name / names[1]
    return "{} (A) and {} (B)".format(*names)


def _is_trace(path: Path) -> bool:
    """Whether it exists, and is neither a result nor a folder that expbench runs jobs in."""
    if not path.is_dir():
        return path.exists() and path.name != "result.json"
    markers = ("manifest.json", "job.yaml", "result.json", WATCH_MANIFEST)
    return not any(next(path.rglob(name), None) for name in markers)


def _compare_snapshots(args: Namespace) -> int:
    if args.margin is not None or args.fail_slower is not None:
        raise ConfigError(
            "A memory snapshot has no step time: leave out --margin and --fail-slower."
        )
    files = {path: find_snapshots(path) for path in (args.a, args.b)}
    for path, found in files.items():
        if not found:
            what = "is not a memory snapshot" if path.exists() else "does not exist"
            raise ConfigError(f"{path} {what}: name two snapshots, or two folders of them.")
    with reading_traces(args) as reading:
        from expbench.diagnose.memory.difference import compare_memory, memory_difference_document
        from expbench.diagnose.memory.reading import read_snapshots

        a, warnings_of_a = read_snapshots(files[args.a], reading.workers)
        b, warnings_of_b = read_snapshots(files[args.b], reading.workers)
    difference = compare_memory(a, b, warnings_of_a + warnings_of_b)
    write_output(args, memory_difference_document(difference, _title(args.a, args.b)), difference)
    return OK


def _compare_traces(args: Namespace) -> int:
    if args.margin is not None or args.fail_slower is not None:
        raise ConfigError(
            "A trace is one launch, which cannot settle whether B is slower: leave out --margin "
            "and --fail-slower, or compare two runs."
        )
    with reading_traces(args) as reading:
        from expbench.diagnose.difference_report import difference_document
        from expbench.diagnose.trace.difference import compare_traces

        found = compare_traces(args.a, args.b, reading)
    write_output(args, difference_document(found, _title(args.a, args.b)), found)
    return OK


def add_gate_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--fail-slower",
        metavar="PERCENT",
        type=_parse_percent,
        help="exit 1 if B is significantly slower, and by more than this; 3 if that is not settled",
    )


def gate_status(found: comparison.Comparison) -> int:
    return JOB_FAILED if found.tripped else UNDECIDED if found.undecided else OK


def _parse_percent(text: str) -> float:
    try:
        if 0 <= (percent := float(text.removesuffix("%"))) < 1000:
            return percent / 100
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text} is not a percentage: give a number such as 5")
