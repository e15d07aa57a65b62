"""Subcommands and the Python API on a tiny job, and on 1,000 copies of its folder.

Targets: `list` of 1,000 runs takes at most half as long as importing torch, and `export` less time
than running the job. The Python API takes at most 1.1 times as long as the same command. The other
times are printed but not checked.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

from measuring import EXPBENCH, judge, run

ROUNDS = 3
JOB = ["device=cpu", "repeats=1", "profiler=none", "train.steps=5"]
PREDICTED = ["hardware=h100", "world_size=8"]


def python(statement: str) -> list[object]:
    return [sys.executable, "-c", statement]


def main(scratch: Path) -> bool:
    one, many = scratch / "one", scratch / "many"
    run(EXPBENCH, *JOB, f"hydra.run.dir={one}")
    for number in range(1000):
        shutil.copytree(one, many / str(number))
    commands = {
        "import torch": python("import torch"),
        "run": [EXPBENCH, *JOB],
        "expbench.run": python(f"import expbench; expbench.run({JOB})"),
        "predict": [EXPBENCH, "predict", *PREDICTED],
        "expbench.predict": python(f"import expbench; expbench.predict({PREDICTED})"),
        "export": [EXPBENCH, "export", one, "--output", "train.py"],
        "list": [EXPBENCH, "list", many],
        "expbench.load": python(f"import expbench; expbench.load({str(many)!r})"),
    }
    rounds = [
        {name: run(*words).seconds for name, words in commands.items()} for _ in range(ROUNDS)
    ]
    for name in commands:
        print(f"{name}: {median(each[name] for each in rounds):.2f} s")
    targets = [
        ("list", "import torch", 0.5),
        ("export", "run", 1),
        ("expbench.run", "run", 1.1),
        ("expbench.predict", "predict", 1.1),
    ]
    verdicts = [
        judge(f"{name} over {other}", [each[name] / each[other] for each in rounds], high=limit)
        for name, other, limit in targets
    ]
    return all(verdicts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not main(Path(temporary)))
