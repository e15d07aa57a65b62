"""If no set-up fits: the changes, outside the search's space, that would make the closest fit."""

import math
from pathlib import Path

from expbench.config.profiles import with_links
from expbench.config.secret_variables import with_secrets
from expbench.config.validate import hardware_profile
from expbench.sweep.fixes import Shortage, ask_for_fixes
from expbench.sweep.out_of_memory import can_have_fixes, measured_shortage
from expbench.sweep.progress import Progress
from expbench.tune.files import TOO_LARGE
from expbench.tune.outcome import Tuning


def store_fixes(tuning: Tuning, folder: Path, progress: Progress) -> None:
    space, state = tuning.space, tuning.state
    has_failed = state.is_finished and tuning.winner is None and not space.unplanned
    if not has_failed or state.fixed_set_up is not None or not can_have_fixes(space.base):
        return
    results = {x.candidate: tuning.results.get(x.folder) for x in state.trials if x.seconds}
    too_large = [n for n, reason in state.excluded.items() if reason in TOO_LARGE]
    if not (known := [n for n in too_large if space.predicted_for or results.get(n)]):
        return

    def peak_bytes(index: int) -> float:
        measured = result.memory.peak_bytes if (result := results.get(index)) else None
        return measured or space.candidates[index].predicted_bytes or math.inf

    closest = min(known, key=peak_bytes)
    job, _ = with_secrets(space.job(closest))
    if result := results.get(closest):
        shortage = measured_shortage(job, result)
    else:
        profile = with_links(hardware_profile(job.hardware))
        shortage = Shortage(job, profile, space.candidates[closest].overrides)
    shortage.peak_limit_bytes = space.limit_bytes
    progress.say("Predicting which changes would fit")
    state.fixed_set_up = closest
    ((state.fixes, state.fix_notes),) = ask_for_fixes([shortage])
    state.write(folder)
