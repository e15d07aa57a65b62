"""A watched run's row in `expbench list`."""

import shlex
from pathlib import Path

from expbench.listing.runs import Run
from expbench.watch.reading.records import median, or_none, read_columns
from expbench.watch.reading.run import read_run
from expbench.watch.reading.state import read_state
from expbench.watch.reading.steps import WARM_UP

_RECENT_STEPS = 1000


def describe(folder: Path) -> Run:
    watched = read_run(folder)
    manifest, status = watched.manifest, read_state(watched).status
    commit = manifest.get("commit")
    run = Run(
        folder=str(folder),
        started_at=manifest["started_at"],
        kind="watch",
        command=f"expbench watch -- {shlex.join(manifest['command'])}",
        commit=commit.removesuffix("-dirty") if commit else None,
        has_uncommitted_changes=commit.endswith("-dirty") if commit else None,
        status="ok" if status == "finished" else status,
    )
    for lead in [attempt.lead for attempt in watched.attempts if attempt.steps][-1:]:
        start = max(lead.steps - _RECENT_STEPS, min(WARM_UP, lead.steps // 2))
        steps = read_columns(lead.steps_file, start, lead.steps, ["step_ms"])
        run.step_ms = or_none(median(steps["step_ms"]))
        run.describe_speed()
    return run
