"""The row of `expbench ab` in `expbench list`."""

from pathlib import Path

from expbench.listing.glance import JobGlance
from expbench.listing.runs import Run
from expbench.results.units import figure


def conclude(run: Run, folder: Path, jobs: list[JobGlance]) -> None:
    if all(job.status == "ok" and job.mean_ms for job in jobs):
        run.headline = ", ".join(f"{job.name} {figure(job.mean_ms)}" for job in jobs) + " ms"
