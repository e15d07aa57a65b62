"""Recorded events, costed for one job on one kind of hardware."""

from collections.abc import Sequence
from typing import NamedTuple

from expbench.config.hardware import Profile
from expbench.config.schema import Job
from expbench.prediction.events import (
    LOSS,
    Allocation,
    AttentionCall,
    CollectiveCall,
    Event,
    Gradient,
    MatmulCall,
    Operator,
    Segment,
)
from expbench.prediction.kernels import Kernels
from expbench.prediction.network import Network
from expbench.prediction.timeline import Work
from expbench.train.plan import plan_of

_VIEW_COST = 0.4  # assumed: the host's time for a view, over that for an operator with a kernel


class Stretch(NamedTuple):
    """The work up to the next complete gradient, or the next wait for the device."""

    work: Work
    gradient: int | None  # the parameter whose gradient it completes, by its index in the segment


class Costs:
    def __init__(self, job: Job, profile: Profile) -> None:
        self.job, self.plan, self.profile = job, plan_of(job), profile
        self.kernels = Kernels(profile, job)
        per_node = min(job.cluster.ranks_per_node or profile.gpus_per_node, job.processes)
        self.network = Network(profile, job.dims, per_node)
        self._stretches: dict[int, list[Stretch]] = {}

    def stretches(self, segment: Segment, is_forward: bool) -> list[Stretch]:
        events = segment.forward if is_forward else segment.backward
        if id(events) not in self._stretches:  # like segments share their list
            is_replayed = self.job.compiler.uses_cuda_graphs and segment.name != LOSS
            self._stretches[id(events)] = self.of_events(events, is_replayed)
        return self._stretches[id(events)]

    def seconds(self, segment: Segment, is_forward: bool) -> float:
        """The time of a pass by itself."""
        works = [stretch.work for stretch in self.stretches(segment, is_forward)]
        host, device = sum(x.host for x in works), sum(x.device for x in works)
        return host + device if self.profile.is_cpu else max(host, device)

    def of_events(self, events: Sequence[Event], is_replayed: bool = False) -> list[Stretch]:
        stretches, work = [], Work()
        for event in events:
            if isinstance(event, Allocation):
                work.usage.add(event)
            elif isinstance(event, Operator):
                self._add(event, work, 0.0 if is_replayed else self._host_seconds(event))
                work.synchronizes = event.synchronizes
            if isinstance(event, Gradient) or work.synchronizes:
                stretches.append(Stretch(work, getattr(event, "parameter", None)))
                work = Work()
        return [*stretches, Stretch(work, None)]

    def _host_seconds(self, operator: Operator) -> float:
        profile = self.profile
        if isinstance(operator.work, CollectiveCall):
            own = profile.collective_us
        else:
            own = profile.operator_us * (operator.launches if operator.bytes else _VIEW_COST)
        return (own + operator.dispatches * profile.dispatch_us) / 1e6

    def _add(self, operator: Operator, work: Work, host: float) -> None:
        if isinstance(operator.work, CollectiveCall):
            work.launch(host, "communication", self._exposed_seconds(operator.work))
            work.usage.borrow(self.scratch_bytes(operator.work.op, operator.work.bytes))
            return
        seconds = self.kernels.seconds(operator) if operator.bytes else 0.0
        if isinstance(operator.work, AttentionCall):
            work.launch(host, "attention", seconds)
            self._pass_keys_around(operator.work, work, seconds)
        else:
            kind = "matmul" if isinstance(operator.work, MatmulCall) else "memory_bound"
            work.launch(host, kind, seconds)

    def scratch_bytes(self, op: str, size: float) -> int:
        """gloo gathers into a buffer of its own, and reduce-scatters by all-reducing a copy."""
        has_copy = self.profile.is_cpu and op in ("all_gather", "reduce_scatter")
        return round(size) if has_copy else 0

    def _exposed_seconds(self, collective: CollectiveCall) -> float:
        op, axis, size = collective
        seconds = self.network.seconds(op, self.network.groups[axis], size)
        overlaps = self.job.parallelism.async_tp and axis == "tp" and op != "all_reduce"
        return seconds * (1 - self.profile.async_tp_overlap * overlaps)

    def _pass_keys_around(self, attention: AttentionCall, work: Work, seconds: float) -> None:
        """torch's ring gathers the keys and values while it attends to the rank's own.

        Backward also passes their gradients on, in fp32, after each of its steps.
        """
        ranks, group = attention.ring, self.network.groups["cp"]
        if ranks == 1:
            return
        size, profile = attention.key_value_bytes, self.profile
        hidden = (1 - self.network.interference(group)) * seconds / ranks
        exposed = max(0.0, self.network.seconds("all_gather", group, size * ranks) - hidden)
        if attention.is_backward:
            passing = self.network.seconds("send_recv", group, 2 * size)
            exposed += passing + (ranks - 1) * max(0.0, passing - hidden)
        host = ranks * (profile.collective_us + 10 * profile.operator_us) / 1e6
        work.launch(host, "communication", exposed)
        # Each step's output is merged into the total, in fp32.
        output = attention.heads * attention.queries * attention.width * 4
        work.launch(0.0, "memory_bound", self.kernels.traffic_seconds(3 * ranks * output))
        work.usage.borrow(round(size * ranks + 2 * output))
