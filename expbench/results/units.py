"""Formatting numbers, dates and paths for display."""

import math
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def figure(value: float | None) -> str:
    """Format with three significant digits, but never drop digits of the integer part."""
    if value is None:
        return ""
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{decimals}f}"


def size(count: int | None) -> str:
    if count is None:
        return ""
    for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if count >= unit:
            return f"{figure(count / unit)} {name}"
    return f"{count} B"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def shown_path(path: Path) -> str:
    """Relative, if it is within the working folder."""
    with suppress(ValueError, OSError):
        return str(path.relative_to(Path.cwd()))
    return str(path)


def date(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))


def iso_date(timestamp: float) -> str:
    """In local time, with its offset."""
    return datetime.fromtimestamp(timestamp).astimezone().isoformat(timespec="seconds")


def duration(seconds: float) -> str:
    for unit, name in ((3600, "h"), (60, "min")):
        if seconds >= 2 * unit:
            return f"{figure(seconds / unit)} {name}"
    return f"{figure(round(seconds, 3))} s"
