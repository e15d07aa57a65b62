"""The step time that expbench's loop reports, against a bare loop over the same model.

The two take turns within one process, since launches differ by far more than the 2% at issue.
"""

import sys
import time
from statistics import median

import torch
import torch.distributed as dist
from measuring import judge

from expbench.clusters.local import LocalCluster
from expbench.config.compose import Composer
from expbench.engine import loop
from expbench.engine.build import build_step, build_workload
from expbench.engine.compile import Compilation
from expbench.engine.pulse import Pulse
from expbench.engine.tuning import keep_memory
from expbench.parallel.mesh import build_mesh

CPU = torch.device("cpu")
CASES = {
    "model.args.layers=1 train.batch_size=2 train.seq_len=40": (300, 6),
    "train.batch_size=14": (60, 3),
}


def ratios_for(settings: str, turns: int, steps: int) -> tuple[float, list[float]]:
    composer, overrides = Composer(), ["parallelism=single", "device=cpu", *settings.split()]
    job, _ = LocalCluster().resolve(composer.job(composer.master(overrides), overrides, None).job)
    step, _ = build_step(build_workload(job), job, build_mesh(job, CPU), Compilation(job), None)
    model, optimizer, ((tokens, labels),) = step.model.module, step.optimizer, step.microbatches

    def bare() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        step.workload.loss(model(tokens), labels).backward()
        optimizer.step()
        return 1000 * (time.perf_counter() - start)

    pulse, ratios = Pulse(job), []
    loop.warm_up(step, CPU, pulse)
    for _ in range(turns):
        ours = median(each.time.wall_ms for each in loop.timed_steps(step, CPU, pulse, steps, 0))
        ratios.append(ours / median(bare() for _ in range(steps)))
    fifths = [median(ratios[start::5]) for start in range(5)]
    return median(bare() for _ in range(10)), fifths


if __name__ == "__main__":
    torch.set_num_threads(1)
    keep_memory()  # as a rank does; without it, which side's frees trim the heap is worth 2%
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    found = [ratios_for(settings, *counts) for settings, counts in CASES.items()]
    verdicts = [
        judge(f"Reported over bare, at {ms:.0f} ms", each, 0.98, 1.02) for ms, each in found
    ]
    sys.exit(not all(verdicts))
