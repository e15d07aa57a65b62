"""How often `compare` cries wolf over identical jobs, and how often it finds a planted slow-down.

Jobs run one after another, not in turns, as two separate commands would.
"""

import sys
import tempfile
import time
from collections import Counter

from measuring import judge

import expbench
from expbench.analysis.comparison import compare

ROUNDS, REPEATS = 40, 3
PLANTED = (0, 0.1, 0.3)


def slowed(batch_size: int, by: float) -> tuple:
    """Each step ends by spinning for that share of its own length."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    started = [0.0]

    def spin(*_: object) -> None:
        until = time.perf_counter() + by * (time.perf_counter() - started[0])
        while time.perf_counter() < until:
            pass

    model.register_forward_pre_hook(lambda *_: started.__setitem__(0, time.perf_counter()))
    register_optimizer_step_post_hook(spin)
    return model, torch.randn(batch_size, 32, 256)


def main() -> bool:
    settings = f"model=custom device=cpu profiler=none repeats={REPEATS} train.steps=25"
    # The baseline is planted a hair of its own, so that it is not skipped as a twin.
    shares = ",".join(map(str, (1e-9, *PLANTED)))
    sweep = f"train.seed=range({ROUNDS}) +model.args.by={shares} hydra.sweeper.max_batch_size=1"
    with tempfile.TemporaryDirectory() as folder:
        places = f"model.factory='{__file__}:slowed'", f"hydra.sweep.dir='{folder}'"
        results = expbench.run([*settings.split(), *sweep.split(), *places], quiet=True)
    verdicts = {share: Counter() for share in PLANTED}
    for base, *others in zip(*[iter(results)] * (1 + len(PLANTED)), strict=True):
        for share, other in zip(PLANTED, others, strict=True):
            verdicts[share][compare([base], [other], margin=0.05).pairs[0].verdict] += 1
    for share, counts in verdicts.items():
        print(f"{share:.0%} slower: {dict(counts)}")
    alarms = verdicts[0]["faster"] + verdicts[0]["slower"]
    return judge("False alarms", [alarms / ROUNDS], high=0.05)


if __name__ == "__main__":
    sys.exit(not main())
