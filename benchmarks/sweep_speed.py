"""An 8-job sweep of a 2-layer BERT: expbench against a loop of torchrun, whole commands.

Exits 1 if expbench is not TARGET times sooner.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET = 3.0
WORLD_SIZES, BUCKETS_MB = (1, 2), (1, 5, 25, 100)
WARMUP, STEPS = 5, 25
BIN = Path(sys.executable).parent


def expbench_commands() -> list[list[str]]:
    return [
        [
            str(BIN / "expbench"),
            *("-m", "model=hf_bert", "model.size=tiny", "device=cpu", "repeats=1", "profiler=none"),
            f"world_size={','.join(map(str, WORLD_SIZES))}",
            f"parallelism.bucket_cap_mb={','.join(map(str, BUCKETS_MB))}",
            f"train.warmup={WARMUP}",
            f"train.steps={STEPS}",
        ]
    ]


def torchrun_commands() -> list[list[str]]:
    return [
        [
            *(str(BIN / "torchrun"), "--standalone", "--local-addr=127.0.0.1"),
            f"--nproc-per-node={ranks}",
            str(Path(__file__).with_name("plain_bert.py").absolute()),
            *(f"--bucket-cap-mb={bucket}", f"--warmup={WARMUP}", f"--steps={STEPS}"),
        ]
        for ranks, bucket in itertools.product(WORLD_SIZES, BUCKETS_MB)
    ]


def seconds(commands: list[list[str]]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        for command in commands:
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    ratios = []
    for _ in range(parser.parse_args().rounds):
        ours, theirs = seconds(expbench_commands()), seconds(torchrun_commands())
        ratios.append(theirs / ours)
        print(f"expbench {ours:.1f} s, torchrun loop {theirs:.1f} s: {ratios[-1]:.2f}x", flush=True)
    ratio = statistics.median(ratios)
    print(f"{ratio:.2f}x sooner ({min(ratios):.2f} to {max(ratios):.2f}); the target is {TARGET}x")
    return int(ratio < TARGET)


if __name__ == "__main__":
    sys.exit(main())
