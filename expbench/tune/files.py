"""The two files of `expbench tune`: its set-ups, written once, and how far the search has got."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from expbench.config.errors import ConfigError
from expbench.config.keys import as_dict, updated
from expbench.config.schema import Job
from expbench.config.warnings import JobWarning
from expbench.results.directory import read_if_present, write_json
from expbench.results.prediction import Prediction, Remedy
from expbench.results.schema import Status

Content = TypeVar("Content")
# Why a set-up is out of the search. tune/report.py has a sentence for each.
Exclusion = Literal[
    "conflict",
    "failed",
    "mismatch",
    "like_mismatch",
    "oom",
    "over_limit",
    "no_peak",
    "needs_more",
    "predicted_too_large",
    "too_long",
    "unpredicted",
    "other_model",
    "unknown_work",
    "other_loss",
]
EXCLUDED_BY_STATUS: dict[str, Exclusion] = {
    "oom": "oom",
    "mismatch": "mismatch",
    "skipped": "conflict",
    "cancelled": "too_long",
}
TOO_LARGE: tuple[Exclusion, ...] = ("oom", "over_limit", "needs_more", "predicted_too_large")
NOT_COMPARABLE: tuple[Exclusion, ...] = ("other_model", "unknown_work")

START = 0  # the index of the starting set-up among the candidates
_SPACE, _STATE = "space.json", "tuning.json"


@dataclass
class Candidate:
    overrides: dict[str, str]
    command: str
    changes: dict[str, Any] = field(default_factory=dict)  # settings that differ from `Space.base`
    warnings: list[JobWarning] = field(default_factory=list)
    conflict: str | None = None  # why it cannot run
    settings: dict[str, str] = field(default_factory=dict)  # of every key that the space varies
    prediction: Prediction | None = None
    wants_largest_batch: bool = False

    @property
    def predicted_bytes(self) -> int | None:
        return self.prediction.peak_bytes if self.prediction else None

    @property
    def label(self) -> str:
        own = (f"{key}={value}" for key, value in self.overrides.items() if key in self.settings)
        return " ".join(own) or ("the defaults" if self.settings else "as it was given")


@dataclass
class Space:
    base: Job  # resolved, with references in place of its secrets
    candidates: list[Candidate]
    memory_gib: float | None = None
    capacity_bytes: int | None = None  # the memory available to a rank's tensors, if known
    margin: float = 0.05
    repeats: int | None = None  # of the winner; None leaves it to the budget
    verify: bool | None = None  # None: if there is the time and the memory
    fixed: list[str] = field(default_factory=list)  # the keys that the user set
    predicted_for: str | None = None  # the hardware, if nothing is to be launched
    unplanned: int = 0  # set-ups that the budget had no time to compose
    is_model_unknown: bool = False  # the space was built without inspecting it
    # The candidates whose loss may differ from the start's, because their microbatches do.
    other_microbatch_sizes: list[int] = field(default_factory=list)
    lists_batch_sizes: bool = False  # the user listed them, so they are tried even so
    loss_couples_samples: bool | None = None  # if it is known before any launch
    grows: bool = False  # for a script without lists: the search adds the changes that it tries

    @property
    def limit_bytes(self) -> int | None:
        return round(self.memory_gib * 2**30) if self.memory_gib else None

    def job(self, index: int) -> Job:
        return self.job_of(self.candidates[index])

    def job_of(self, candidate: Candidate) -> Job:
        return msgspec.convert(as_dict(updated(self.base, candidate.changes)), Job)

    def write(self, folder: Path) -> None:
        write_json(folder / _SPACE, self)

    @classmethod
    def read(cls, folder: Path) -> "Space":
        return _read(folder / _SPACE, cls)


@dataclass
class Trial:
    """One job of the search."""

    folder: str
    candidate: int
    is_fresh: bool = False  # a confirmation run, which had no part in choosing the winner
    seconds: list[float] = field(default_factory=list)  # the wall time of each launch
    failure: Status | None = None
    error: str | None = None
    is_lower_precision: bool = False  # its candidate's set-up, in bf16


@dataclass
class Comparison:
    """Two candidates that differ in these overrides alone."""

    overrides: dict[str, str]
    without: int
    with_it: int
    ratios: list[float] = field(default_factory=list)  # the gain in each pair of launches
    is_kept: bool | None = None  # None until it is decided

    @property
    def winner(self) -> int:
        return self.with_it if self.is_kept else self.without


@dataclass
class TuningState:
    budget_s: float | None
    spent_s: float = 0.0
    trials: list[Trial] = field(default_factory=list)
    # Candidates, by their index in the space.
    ranking: list[int] = field(default_factory=list)  # those that fit, fastest first
    excluded: dict[int, Exclusion] = field(default_factory=dict)
    # The folders of the fresh launches.
    best: str | None = None
    start: str | None = None
    unverified: str | None = None  # why the winner was not verified
    lower_precision: list[str] = field(default_factory=list)  # in bf16, and the winner beside it
    no_lower_precision: str | None = None  # why none is offered
    # If no set-up fits: the candidate that the fixes are for, and those.
    fixed_set_up: int | None = None
    fixes: list[Remedy] = field(default_factory=list)
    fix_notes: list[str] = field(default_factory=list)
    # Of a script's changes.
    comparisons: list[Comparison] = field(default_factory=list)
    untried: list[str] = field(default_factory=list)  # for lack of time
    standing: str = ""  # the latest line of progress
    is_finished: bool = False

    def write(self, folder: Path) -> None:
        write_json(folder / _STATE, self)

    @classmethod
    def read(cls, folder: Path) -> "TuningState":
        return _read(folder / _STATE, cls)


def _read(file: Path, kind: type[Content]) -> Content:
    if (content := read_if_present(file, kind)) is None:
        raise ConfigError(f"{file} is missing: run `expbench tune` again.")
    return content
