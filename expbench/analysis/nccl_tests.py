"""Reading the logs of nccl-tests and rccl-tests, in their old and new column layouts."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from expbench.analysis.bus import bus_factor
from expbench.config.errors import ConfigError
from expbench.config.hardware import Curve
from expbench.config.schema import COLLECTIVES
from expbench.config.text import read_text

_MAX_BYTES = 64 << 20  # NCCL_DEBUG=INFO makes long logs
_PREFIX = re.compile(r"^(\[\d+,\d+\]<std\w+>:|\s*\d+: )")  # of mpirun --tag-output, or srun --label
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_START = re.compile(r"#\s*nThread\b", re.IGNORECASE)
_NAME = re.compile(r"Collective test starting:\s*(\w+)", re.IGNORECASE)
_RANK = re.compile(r"#\s*Rank\s+(\d+)\s+(?:Group\s+0\s+)?Pid\s+\d+\s+on\s+(\S+)", re.IGNORECASE)
_BY_LETTERS = {op.replace("_", ""): op for op in COLLECTIVES}


def read_curves(file: Path) -> list[Curve]:
    """A curve for each test in a log. Tests of other collectives, or of one rank, are left out."""
    text = _COLOUR.sub("", read_text(file, _MAX_BYTES))
    lines = [_PREFIX.sub("", line).strip() for line in text.splitlines()]
    curves = [curve for name, test in _tests(lines) if (curve := _curve(name, test, file))]
    if not curves:
        raise ConfigError(
            f"{file} has no times of {', '.join(COLLECTIVES)} on two ranks or more: give the whole "
            "output of an nccl-tests program, with its list of devices."
        )
    return curves


def _tests(lines: list[str]) -> Iterator[tuple[str | None, list[str]]]:
    name, following, test = None, None, list[str]()
    for line in lines:
        if match := _NAME.search(line):
            following = match[1]
        elif _START.match(line):
            yield name, test
            name, following, test = following, None, []
        test.append(line)
    yield name, test


def _curve(name: str | None, lines: list[str], file: Path) -> Curve | None:
    hosts = {int(match[1]): match[2] for line in lines if (match := _RANK.match(line))}
    rows = list(_rows(lines))
    if len(hosts) < 2 or not rows:
        return None
    op = _BY_LETTERS.get(_letters(name)) if name else _inferred_op(rows[-1], len(hosts), file)
    times = defaultdict(list)
    for row in rows:
        times[int(row["size"])].append(float(row["time"]))
    sizes = sorted(times)
    nodes = len(set(hosts.values()))
    return Curve(op, len(hosts), nodes, sizes, [median(times[x]) for x in sizes]) if op else None


def _rows(lines: list[str]) -> Iterator[dict[str, str]]:
    """The out-of-place columns, which come first."""
    headings: list[str] = []
    for line in lines:
        words = line.lower().split()
        if words[:2] == ["#", "size"] and {"time", "algbw", "busbw"} <= set(words):
            headings = words[1 : words.index("busbw") + 1]
        elif headings and len(words) >= len(headings) and words[0].isdecimal():
            row = dict(zip(headings, words, strict=False))
            numbers = (row[name] for name in ("time", "algbw", "busbw"))
            is_whole = all(re.fullmatch(r"\d+\.?\d*(e[+-]?\d\d)?", each) for each in numbers)
            if is_whole and int(row["size"]) and float(row["time"]):
                yield row


def _inferred_op(row: dict[str, str], ranks: int, file: Path) -> str:
    """Old logs do not name their collective. Its bus factor and its reduction narrow it down."""
    reduces = row.get("redop", "none") != "none"
    factor = float(row["busbw"]) / (float(row["algbw"]) or math.inf)
    possible = [
        op
        for op in COLLECTIVES
        if ("reduce" in op or op == "send_recv") == reduces
        and math.isclose(bus_factor(op, ranks), factor, rel_tol=0.03)
    ]
    named = [op for op in possible if _letters(op) in _letters(file.name)]
    if len(named or possible) != 1:
        raise ConfigError(
            f"{file} does not say which collective it timed: put its name, such as "
            f"{(possible or COLLECTIVES)[0]}, in the file's name."
        )
    return (named or possible)[0]


def _letters(name: str) -> str:
    return re.sub(r"[^a-z]|perf$", "", name.lower())
