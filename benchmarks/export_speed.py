"""An exported script's mean step time, over that of the job that it came from.

Launches on a shared machine differ by more than the 5% tolerance, so the job and its script are
run in turn, in alternate order, and the median of the pairs' ratios is judged.
"""

import re
import sys
import tempfile
from pathlib import Path

from measuring import EXPBENCH, TORCHRUN, judge, run

import expbench

PAIRS, STEPS = 3, 40
COMMON = f"device=cpu world_size=2 repeats=1 profiler=none train.steps={STEPS} model.args.layers=2"
SET_UPS = (
    "parallelism=ddp train.microbatches=2",
    "parallelism=fsdp parallelism.checkpointing=2",
    "parallelism=tp train.clip_norm=1",
)


def job_ms(set_up: str, folder: Path) -> float:
    run(EXPBENCH, *COMMON.split(), *set_up.split(), f"hydra.run.dir='{folder}'")
    (result,) = expbench.load(folder)
    return result.step_ms.mean


def script_ms(script: Path) -> float:
    output = run(*TORCHRUN, "--nproc-per-node=2", script).output
    return float(re.search(r"mean step time (\S+) ms", output)[1])


def script_over_job(set_up: str, pairs: int) -> list[float]:
    with tempfile.TemporaryDirectory() as name:
        folder, script = Path(name), Path(name, "train_fast.py")
        first_ms = job_ms(set_up, folder / "0")
        run(EXPBENCH, "export", folder / "0", "--output", script)
        ratios = [script_ms(script) / first_ms]
        for pair in range(1, pairs):
            if pair % 2:
                ratios.append(script_ms(script) / job_ms(set_up, folder / str(pair)))
            else:
                ratios.append(1 / job_ms(set_up, folder / str(pair)) * script_ms(script))
        return ratios


if __name__ == "__main__":
    pairs = int(sys.argv[1]) if sys.argv[1:] else PAIRS
    verdicts = [
        judge(f"Script over job, {set_up}", script_over_job(set_up, pairs), low=0.95, high=1.05)
        for set_up in SET_UPS
    ]
    sys.exit(not all(verdicts))
