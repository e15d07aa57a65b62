"""The two ways in which a job's settings can be wrong."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches


class ConfigError(Exception):
    """Bad input. Nothing starts; the message names the cause and the mend."""


class Conflict(ConfigError):
    """Good values that cannot go together. A sweep skips the job and carries on."""


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def suggest(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest known word, or all of them when none is near."""
    known = list(known)
    if close := get_close_matches(word.lower(), known, n=1):
        return f"Did you mean {prefix}{close[0]}?"
    return f"Choose from: {', '.join(known)}."
