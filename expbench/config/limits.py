"""Limits on single values, written beside their types in the schema."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, Protocol

from expbench.config.errors import ConfigError, suggest


class Limit(Protocol):
    def check(self, key: str, value: Any) -> Any:
        """The value in its canonical spelling; raises ConfigError if it is out of bounds."""


@dataclass(frozen=True)
class Whole:
    low: int
    high: int = 2**31 - 1
    word: str | None = None  # a word that is allowed in place of a number, such as `auto`

    def check(self, key: str, value: Any) -> Any:
        if self.word and str(value).lower() == self.word:
            return self.word
        if isinstance(value, str) and value.isdecimal():  # as from ${oc.env:...}
            value = int(value)
        if type(value) is not int or value < self.low:
            or_word = f", or {self.word}" if self.word else ""
            raise ConfigError(f"{key}={value}: use a whole number of {self.low} or more{or_word}.")
        if value > self.high:
            raise ConfigError(f"{key}={value}: use {self.high:,} at most.")
        return value


@dataclass(frozen=True)
class Real:
    zero: bool = False  # whether 0 is allowed
    high: float = 1e9

    def check(self, key: str, value: Any) -> Any:
        is_number = type(value) in (int, float) and math.isfinite(value)
        if not is_number or value < 0 or (value == 0 and not self.zero):
            bound = "of 0 or more" if self.zero else "above 0"
            raise ConfigError(f"{key}={value}: use a number {bound}.")
        if value > self.high:
            raise ConfigError(f"{key}={value}: use {self.high:,.0f} at most.")
        return value


# Selective checkpointing saves the output of every nth matmul.
SELECTIVE = {"selective": 1, "selective_half": 2}
LOSS_CHUNKS = 8  # what is suggested: more save little, and cost about as much time


class EveryNth:
    """Which blocks to checkpoint: 0 or `off`, 1 or `all`, n for every nth, or `SELECTIVE`."""

    def check(self, key: str, value: Any) -> Any:
        word = str(value).strip().lower()
        if word in ("off", "false", "none"):
            return 0
        if word in ("all", "on", "true", "full"):
            return 1
        if word in SELECTIVE:
            return word
        if not (word.isdecimal() and len(word) < 9):
            raise ConfigError(
                f"{key}={value}: use off, selective, all, selective_half, or a number n for every "
                "nth."
            )
        return int(word)


@dataclass(frozen=True)
class BoolOr:
    word: str

    def check(self, key: str, value: Any) -> Any:
        choice = OneOf("false", "true", self.word).check(key, value)
        return choice if choice == self.word else choice == "true"


class OneOf:
    def __init__(self, *choices: str) -> None:
        self.choices = choices

    def check(self, key: str, value: Any) -> Any:
        for choice in self.choices:
            if _normalized(choice) == _normalized(str(value)):
                return choice
        hint = suggest(str(value), self.choices, prefix=f"{key}=")
        raise ConfigError(f"{key}={value} is not an option. {hint}")


@dataclass(frozen=True)
class Line:
    """Text that goes into a script or a command, where a line break would start a new command."""

    may_break: bool = False

    def check(self, key: str, value: Any) -> Any:
        if isinstance(value, dict | list) or value is None:
            raise ConfigError(f"{key} holds {value}: put each item in quotes, as in ['ITEM'].")
        text = str(value)
        if "\0" in text or not (self.may_break or text.isprintable()):
            raise ConfigError(f"{key}={text!r} holds a control character: write it on one line.")
        return text


@dataclass(frozen=True)
class ListOf:
    item: Limit
    empty: bool = True

    def check(self, key: str, value: Any) -> Any:
        items = as_list(value)
        if not (items or self.empty):
            raise ConfigError(f"{key} is empty: give it one item or more.")
        return [self.item.check(key, item) for item in items]


Count = Annotated[int, Whole(1)]
OptionalCount = Annotated[int | None, Whole(1)]
CountOrAuto = Annotated[int | str, Whole(1, 2**20, word="auto")]
Positive = Annotated[float, Real()]
OptionalPositive = Annotated[float | None, Real()]
OptionalLine = Annotated[str | None, Line()]
Lines = Annotated[Any, ListOf(Line())]  # Any, so that Hydra also accepts a single item


def as_list(value: Any) -> list[Any]:
    """A key that takes a list also takes a single item, or null for an empty list."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _normalized(word: str) -> str:
    """Drop case and separators, so that LoopedBFS matches looped_bfs."""
    return re.sub(r"[\s_/-]", "", word.lower())
