"""Timing collectives by themselves, and checking what they deliver."""

import math
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from expbench.config.schema import Job
from expbench.engine.pulse import Pulse
from expbench.parallel.mesh import pass_on, synchronize
from expbench.results.samples import CollectiveSample

_ROUNDS = 5
_ROUND_S = 0.02  # of back-to-back calls, as nccl-tests times them
_MAX_CALLS = 200
_PERIOD = 251  # values stay small enough for fp32 to sum exactly


class _Trial(NamedTuple):
    run: Callable[[], object]
    output: Tensor
    expected: Tensor  # after one run


def measure_collectives(job: Job, device: torch.device, pulse: Pulse) -> list[CollectiveSample]:
    samples = []
    # Whole fp32 elements for each rank. As in nccl-tests, a size is that of the total array.
    counts = {max(1, round(mb * 2**18 / job.ranks)) * job.ranks for mb in job.collectives.sizes_mb}
    for op in dict.fromkeys(job.collectives.ops):
        for count in sorted(counts):
            pulse.beat()  # the first call may open connections
            trial = _trial(op, count, device)
            trial.run()
            wrong = int((trial.output != trial.expected).sum())
            trial.output.zero_()  # so that sums in place stay finite
            times = _time_rounds(trial.run, device, pulse)
            samples.append(CollectiveSample(op, 4 * count, times, wrong))
    return samples


def _trial(op: str, count: int, device: torch.device) -> _Trial:
    me, ranks = dist.get_rank(), dist.get_world_size()
    pattern = (torch.arange(count, device=device) % _PERIOD).float()
    mine, parts = pattern + me, pattern.view(ranks, -1)  # rank r starts with pattern + r
    total = ranks * pattern + ranks * (ranks - 1) // 2
    senders = torch.arange(ranks, device=device)[:, None]
    output = torch.zeros_like(mine)

    match op:
        case "all_reduce":
            return _Trial(lambda: dist.all_reduce(mine), mine, total)
        case "broadcast":
            return _Trial(lambda: dist.broadcast(mine, 0), mine, pattern)
        case "all_gather":
            part, gathered = parts[me] + me, (parts + senders).flatten()
            return _Trial(lambda: dist.all_gather_into_tensor(output, part), output, gathered)
        case "reduce_scatter":
            part, summed = output[: count // ranks], total.view(ranks, -1)[me]
            return _Trial(lambda: dist.reduce_scatter_tensor(part, mine), part, summed)
        case "all_to_all":
            received = (parts[me] + senders).flatten()
            return _Trial(lambda: dist.all_to_all_single(output, mine), output, received)
    return _Trial(lambda: pass_on(mine, output), output, pattern + (me - 1) % ranks)


def _time_rounds(run: Callable[[], object], device: torch.device, pulse: Pulse) -> list[float]:
    def seconds_a_call(calls: int) -> float:
        pulse.beat(is_in_step=True)
        dist.barrier()
        synchronize(device)
        started = perf_counter()
        for _ in range(calls):
            run()
        synchronize(device)
        return (perf_counter() - started) / calls

    pace = torch.tensor(seconds_a_call(1), device=device)
    dist.all_reduce(pace, dist.ReduceOp.MAX)
    calls = min(math.ceil(_ROUND_S / pace.item()), _MAX_CALLS)
    return [seconds_a_call(calls) * 1e6 for _ in range(_ROUNDS)]
