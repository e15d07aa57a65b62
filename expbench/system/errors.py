"""Recognizing errors by their text."""

import re

_OUT_OF_MEMORY = (
    *("out of memory", "can't allocate memory", "not enough memory", "bad_alloc"),
    *("cublas_status_alloc_failed", "failed to cuda calloc"),  # the second is NCCL's
)
_BROKEN_CONNECTION = ("by peer", "broken pipe", "remote process exited", "failed to recv")
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40, "PiB": 2**50}
_SIZE = rf"(\d+(?:\.\d*)?) ({'|'.join(_UNITS)})"


def is_out_of_memory(report: str) -> bool:
    """`report` is an exception with its type, as a traceback ends, or lines of a log."""
    return "MemoryError" in report or any(phrase in report.lower() for phrase in _OUT_OF_MEMORY)


def is_broken_connection(report: str) -> bool:
    return any(phrase in report.lower() for phrase in _BROKEN_CONNECTION)


def requested_bytes(report: str) -> int | None:
    """As torch or numpy states it. That is exact for a CPU tensor, and otherwise rounded."""
    return stated_bytes(report, "(?:[Tt]ried|Unable) to allocate {}")


def stated_bytes(report: str, pattern: str) -> int | None:
    """The size that stands where `pattern` has braces."""
    if not (found := re.search(pattern.format(_SIZE), report)):
        return None
    number, unit = found.groups()
    return round((int(number) if number.isdecimal() else float(number)) * _UNITS[unit])
