"""Is B faster or slower than A? Each is the folder of a run or a sweep."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from pathlib import Path

from expbench.analysis import comparison
from expbench.cli.exits import JOB_FAILED, OK
from expbench.report.comparison import markdown, print_comparison
from expbench.report.terminal import show_json
from expbench.results.collection import load

_USUAL_MARGIN = 0.05


def compare(argv: Sequence[str]) -> int:
    parser = ArgumentParser(prog="expbench compare", description=__doc__)
    parser.add_argument("a", metavar="A", type=Path)
    parser.add_argument("b", metavar="B", type=Path)
    for flag, meaning in (
        ("--margin", "how close counts as the same (5)"),
        ("--fail-slower", "exit 1 if B is surely slower, and by more than this"),
    ):
        parser.add_argument(flag, metavar="PERCENT", type=_share, help=meaning)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON alone")
    form.add_argument("--markdown", action="store_true", help="for a pull request")
    args = parser.parse_args(argv)

    limit = args.fail_slower
    margin = (
        min(_USUAL_MARGIN, 1 if limit is None else limit) if args.margin is None else args.margin
    )
    found = comparison.compare(load(args.a), load(args.b), margin)
    tripped = [
        pair for pair in found.pairs if limit is not None and comparison.trips_gate(pair, limit)
    ]
    if limit is not None:
        if tripped:
            found.warnings.append(f"The gate has tripped for {len(tripped)} of {len(found.pairs)}.")
        if doubtful := [p for p in found.pairs if p.verdict == "inconclusive" and p not in tripped]:
            found.warnings.append(f"The gate cannot judge {len(doubtful)} of {len(found.pairs)}.")

    if args.json:
        show_json(found)
    elif args.markdown:
        print(markdown(found))
    else:
        print_comparison(found)
    return JOB_FAILED if tripped else OK


def _share(text: str) -> float:
    try:
        if 0 <= (percent := float(text.removesuffix("%"))) < 1000:
            return percent / 100
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text} is no percentage: give a number such as 5")
