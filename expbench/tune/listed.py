"""A search's row in `expbench list`."""

from pathlib import Path

from msgspec import Struct

from expbench.listing.glance import JobGlance
from expbench.listing.runs import Run, unfinished_status
from expbench.results.directory import read_if_present


class _State(Struct):
    """A part of tune.files.TuningState."""

    is_finished: bool
    ranking: list[int]
    best: str | None


def conclude(run: Run, folder: Path, jobs: list[JobGlance]) -> None:
    """Only a confirmed winner gives a figure. A set-up that fails is merely ruled out."""
    state = read_if_present(folder / "tuning.json", _State)
    if not (state and state.is_finished):
        run.status = unfinished_status(folder)
        return
    run.status = "ok" if state.ranking or state.best else "failed"
    for job in jobs:
        if job.name == state.best:
            run.take_figures(job, "best: ")
