"""An exported script's mean step time, over that of the job that it came from.

Launches on a shared machine differ by more than the 5% tolerance. So the job and its script are
alive together, and each is stopped during the other's equally long turns. That doubles both step
times, and both meet the same noise.
"""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import psutil
from measuring import EXPBENCH, TORCHRUN, judge, run

import expbench

PAIRS, STEPS, TURN_S = 3, 400, 0.1
COMMON = "device=cpu world_size=2 repeats=1 profiler=none model.args.layers=2"
SET_UPS = (
    "parallelism=ddp train.microbatches=2",
    "parallelism=fsdp parallelism.checkpointing=2",
    "parallelism=tp train.clip_norm=1",
)


def run_in_turns(commands: Sequence[Sequence[object]], folder: Path) -> list[str]:
    """Each command's output. One that ends first keeps its turns, in which nothing runs."""
    logs = [folder / f"{place}.log" for place in range(len(commands))]
    processes = []
    for command, log in zip(commands, logs, strict=True):
        with log.open("w") as file:
            words = list(map(str, command))
            processes.append(psutil.Popen(words, cwd=folder, stdout=file, stderr=subprocess.STDOUT))
        for_tree(processes[-1], psutil.Process.suspend)
    try:
        for process in cycle(processes):
            if all(each.poll() is not None for each in processes):
                break
            for_tree(process, psutil.Process.resume)
            time.sleep(TURN_S)
            for_tree(process, psutil.Process.suspend)
    finally:
        for process in processes:
            for_tree(process, psutil.Process.resume)
    outputs = [log.read_text() for log in logs]
    if any(process.returncode for process in processes):
        raise SystemExit("\n".join(outputs))
    return outputs


def for_tree(root: psutil.Process, action: Callable[[psutil.Process], None]) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                action(process)


def script_over_job(set_up: str, pairs: int) -> list[float]:
    with tempfile.TemporaryDirectory() as name:
        folder, script = Path(name), Path(name, "train_fast.py")
        job = EXPBENCH, *COMMON.split(), *set_up.split()
        run(*job, "train.steps=5", f"hydra.run.dir='{folder}/exported'")
        run(EXPBENCH, "export", folder / "exported", "--output", script)
        warmup = expbench.load(folder / "exported")[0].job.train.warmup
        torchrun = *TORCHRUN, "--nproc-per-node=2", script, f"--steps={warmup + STEPS}"
        ratios = []
        for pair in range(pairs):
            again = *job, f"train.steps={STEPS}", f"hydra.run.dir='{pair}'"
            output, _ = run_in_turns([torchrun, again], folder)
            script_ms = float(re.search(r"mean step time (\S+) ms", output)[1])
            ratios.append(script_ms / expbench.load(folder / str(pair))[0].step_ms.mean)
        return ratios


if __name__ == "__main__":
    pairs = int(sys.argv[1]) if sys.argv[1:] else PAIRS
    verdicts = [
        judge(f"Script over job, {set_up}", script_over_job(set_up, pairs), low=0.95, high=1.05)
        for set_up in SET_UPS
    ]
    sys.exit(not all(verdicts))
