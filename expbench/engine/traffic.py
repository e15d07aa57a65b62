"""The bytes that a step should send, from the collectives that it calls; and those that it did."""

import os
from collections import defaultdict
from typing import Any

import psutil
import torch.distributed as dist

from expbench.engine.internals.groups import CollectiveSpy
from expbench.engine.step import TrainStep
from expbench.models.nested import tensors_in
from expbench.results.samples import TrafficRecord


def interface_counters() -> tuple[int, int] | None:
    """Bytes sent and received so far on the interface that the ranks use."""
    counters = psutil.net_io_counters(pernic=True).get(os.environ["GLOO_SOCKET_IFNAME"])
    return (counters.bytes_sent, counters.bytes_recv) if counters else None


def observed_traffic(before: tuple[int, int] | None, steps: int) -> TrafficRecord:
    """For each step since the counters were read."""
    if before is None or (after := interface_counters()) is None:
        return TrafficRecord()
    sent, received = ((end - start) / steps for start, end in zip(before, after, strict=True))
    return TrafficRecord(interface_tx=sent, interface_rx=received)


def bytes_sent_in_a_step(step: TrainStep) -> dict[int, float]:
    """To each other rank, in one further step, taking every collective to run as a ring."""
    sent: dict[int, float] = defaultdict(float)

    def note(name: str, arguments: dict[str, Any], group: dist.ProcessGroup) -> None:
        op, ranks, me = name.replace("_", ""), dist.get_process_group_ranks(group), group.rank()
        inputs = [value for key, value in arguments.items() if not key.startswith("out")]
        count, size = sum(tensor.nbytes for tensor in tensors_in(inputs)), len(ranks)
        following, share = (me + 1) % size, (size - 1) / size
        # gloo's reduce-scatter is a whole all-reduce.
        if "allreduce" in op or ("reducescatter" in op and dist.get_backend(group) == "gloo"):
            sent[ranks[following]] += 2 * share * count
        elif "reducescatter" in op:
            sent[ranks[following]] += share * count
        elif "allgather" in op:
            sent[ranks[following]] += (size - 1) * count
        elif "broadcast" in op and following != arguments.get("root_rank", arguments.get("src")):
            sent[ranks[following]] += count
        elif "alltoall" in op:
            for peer in ranks:
                sent[peer] += count / size
        elif "send" in op:
            sent[ranks[arguments["dst"]]] += count

    with CollectiveSpy(note):
        step()
    sent.pop(dist.get_rank(), None)
    return dict(sent)
