"""`expbench analyze` on a memory snapshot, against only unpickling it, each as a whole process.

    python benchmarks/snapshot_speed.py

The snapshot is synthetic, and laid out as torch's are: three events for each allocation, each with
its own list of 30 frames, whose dicts are shared.

Targets: a million allocations in at most 3 times what unpickling takes, with at most 1.5 times its
memory; and time that grows linearly with the size.
"""

import gc
import pickle
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from measuring import EXPBENCH, judge, run

ALLOCATIONS, IN_A_STEP, FRAMES, ROUNDS = 1_000_000, 2000, 30, 3
UNPICKLE = """
import gc, os, pickle, sys
gc.disable()
snapshot = pickle.load(open(sys.argv[1], "rb"))
os._exit(0)
"""


def write(file: Path, allocations: int) -> None:
    gc.disable()
    chance, events = random.Random(0), list[dict]()
    native = [{"filename": "??", "line": 0, "name": f"at::op{n}()"} for n in range(200)]
    engine = {"filename": "??", "line": 0, "name": "torch::autograd::Engine::evaluate_function()"}
    model = [{"filename": "/job/model.py", "line": n, "name": "forward"} for n in range(100)]
    forward = [[*chance.sample(native, FRAMES - 4), *chance.sample(model, 4)] for _ in range(500)]
    backward = [[*chance.sample(native, FRAMES - 1), engine] for _ in range(500)]

    def add(action: str, block: int, frames: list[dict]) -> None:
        size = 512 * (1 + block * 7919 % 4096)
        place = {"addr": (1 << 40) + (block << 22), "size": size, "stream": 0}
        time_us = 1_700_000_000_000_000 + len(events)
        events.append({"action": action, **place, "time_us": time_us, "frames": list(frames)})

    def free(block: int, frames: list[dict]) -> None:
        add("free_requested", block, frames)
        add("free_completed", block, frames)

    half = IN_A_STEP // 2
    for _ in range(allocations // IN_A_STEP):
        for block in range(half):
            add("alloc", block, forward[block % len(forward)])
        for block in reversed(range(half)):
            frames = backward[block % len(backward)]
            add("alloc", half + block, frames)
            free(block, frames)
            free(half + block, frames)
    with file.open("wb") as stream:
        pickle.dump({"segments": [], "device_traces": [events]}, stream)


def main(scratch: Path) -> bool:
    small, large = scratch / "small.pickle", scratch / "large.pickle"
    # Write them in a subprocess, or this process's memory would count towards each child's peak.
    with ProcessPoolExecutor(1) as pool:
        list(pool.map(write, (small, large), (ALLOCATIONS // 10, ALLOCATIONS)))
    print(f"{ALLOCATIONS:,} allocations: {large.stat().st_size / 2**20:.0f} MiB")
    rounds = [
        (
            run(EXPBENCH, "analyze", large),
            run(sys.executable, "-c", UNPICKLE, large),
            run(EXPBENCH, "analyze", small),
        )
        for _ in range(ROUNDS)
    ]
    for name, last in zip(("expbench", "unpickling", "expbench, a tenth"), rounds[-1], strict=True):
        print(f"{name}: {last.seconds:.2f} s, {last.peak_mib:.0f} MiB")
    return all(
        [
            judge("Time over unpickling's", [a.seconds / b.seconds for a, b, _ in rounds], high=3),
            judge("Memory over it", [a.peak_mib / b.peak_mib for a, b, _ in rounds], high=1.5),
            judge(
                "Time at ten times the size", [a.seconds / c.seconds for a, _, c in rounds], high=11
            ),
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not main(Path(temporary)))
