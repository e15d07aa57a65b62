"""The meters for a script. It hands over no model or tensors, so they are searched for."""

import math
import os
import platform
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from expbench.compat import compiler
from expbench.compat.allocator import recording_allocations
from expbench.compat.autograd import is_view
from expbench.compat.devices import tf32_switches
from expbench.compat.dispatch import OperatorObserver
from expbench.compat.modules import ddp_bucket_bytes
from expbench.measure.meters.base import Meter
from expbench.measure.meters.compile import CompileMeter
from expbench.measure.meters.dtype import DtypeCounter, main_dtype
from expbench.measure.meters.energy import EnergyMeter
from expbench.measure.meters.flops import Count, counting_steps, record_flops
from expbench.measure.meters.memory import PeakMeter
from expbench.measure.meters.profiler import NsysMeter, TraceMeter
from expbench.measure.meters.timeline import bytes_by_category, peak_bytes, replay, storages
from expbench.measure.optimizers import optimizer_state
from expbench.measure.step import Steps
from expbench.results import warnings
from expbench.results.facts import MemoryTimeline
from expbench.results.records import RankRecord
from expbench.script.observer.records import StepRecord
from expbench.script.step import ScriptStep, objects_of
from expbench.script.steps_needed import FLOPS_STEPS, MEMORY_STEPS

_FLOPS_STEPS_IF_SHAPES_VARY = 8
_MEMORY_PROFILES = (MEMORY_STEPS - 1, 4, 8, 16)  # the steps in each successive attempt


class ScriptMeter(Meter[ScriptStep]):
    """Keeps the timed steps apart from those before and after them."""

    def before_warm_up(self, step: ScriptStep) -> None:
        self._step = step
        step.observer.events.inspects = True

    def before_timed_steps(self) -> None:
        self._step.start_timing()

    def after_timed_steps(self, step: ScriptStep, record: RankRecord) -> None:
        step.timed, step.records = step.records, []


class ScriptFlopsMeter(Meter[ScriptStep]):
    """Counts the FLOPs of extra eager steps, and scales them to the timed steps' input sizes."""

    profiles = "FLOPs"

    def profile(self, step: ScriptStep, record: RankRecord) -> Steps[None]:
        if not compiler.can_force_eager():
            reason = f"torch {torch.__version__} cannot run compiled code in eager mode"
            record.warnings.append(warnings.not_measured("FLOPs and MFU are unknown", reason, ""))
            return
        peers, sizes = self.context.peers, [_input_elements(each) for each in step.timed]
        shapes_vary = peers.gather([len(set(sizes)) > 1]).any()
        models, dtypes = (
            step.models(),
            DtypeCounter(self.device, *tf32_switches(self.job.device)[1:]),
        )
        has_one_device_each = self._has_one_device_each(step)
        counted: list[tuple[Count, StepRecord]] = []
        for _ in range(_FLOPS_STEPS_IF_SHAPES_VARY if shapes_vary else FLOPS_STEPS):
            self.context.heartbeat.beat()
            with (
                OperatorObserver(dtypes.add),
                counting_steps(count := Count(), models, self.device, step.observer.is_updating),
            ):
                yield nullcontext
            counted.append((count, step.records[-1]))

        fewest = min(seen.other_calls for _, seen in counted)
        plain = [(count, seen) for count, seen in counted if seen.other_calls == fewest]
        elements = sum(_input_elements(seen) for _, seen in plain)
        weight = sum(sizes) / len(sizes) / elements if elements else 1 / len(plain)
        # A CUDA graph's replay calls no operator.
        if not any(seen.was_replayed or not count.flops for count, seen in plain):
            record_flops([(count, weight) for count, _ in plain], self.job, record)
            if has_one_device_each:  # MFU sets a rank's work against one device's peak
                record.model.compute_dtype = main_dtype(dtypes.flops)
        _average_over_ranks(record, peers.gather_objects(record.model))

    def _has_one_device_each(self, step: ScriptStep) -> bool:
        if self.device.type == "cpu" or self.job.shares_gpus:  # the summary allows for that
            return True
        place = platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES"), self.device.index
        ranks = self.context.peers.gather_objects((place, len(step.devices)))
        return len(set(ranks)) == len(ranks) and all(count == 1 for _, count in ranks)


def _average_over_ranks(record: RankRecord, models: Sequence[Any]) -> None:
    """The summary multiplies by the ranks, which may hold different parts of the model."""
    for name in ("flops_per_step", "causal_flops_per_step", "hardware_flops_per_step"):
        counts = [getattr(model, name) for model in models]
        setattr(record.model, name, None if None in counts else round(sum(counts) / len(counts)))


def _input_elements(step: StepRecord) -> int:
    return sum(math.prod(call.shape) for call in step.calls)


def _largest_input(steps: Sequence[StepRecord]) -> int:
    return max((math.prod(call.shape) for step in steps for call in step.calls), default=0)


class ScriptMemoryMeter(PeakMeter[ScriptStep]):
    def before_warm_up(self, step: ScriptStep) -> None:
        self._step = step

    def replays_cuda_graphs(self) -> bool:
        return self._step.has_replayed

    def timeline(self, step: ScriptStep, record: RankRecord) -> Steps[MemoryTimeline]:
        """Keeps profiling until it sees a batch as large as the largest of the timed steps."""
        timelines, largest, seen = [], _largest_input(step.timed), 0
        for steps in _MEMORY_PROFILES:
            self.context.heartbeat.beat()
            timelines.append((yield from self._profile_steps(steps)))
            seen = max(seen, _largest_input(step.records[-steps:]))
            if not self.context.peers.gather([seen < largest]).any():
                break
        if seen < largest and self.device.type == "cpu":
            record.warnings.append(warnings.peak_of_smaller_batches("the script's largest batch"))
        return max(timelines, key=peak_bytes)

    def _profile_steps(self, steps: int) -> Steps[MemoryTimeline]:
        """Needs two or more steps: the first frees what an earlier one left, such as gradients."""
        # The script is suspended inside a range of the last profiler, and closing that range under
        # another profiler would write to freed memory.
        yield nullcontext
        with recording_allocations(self.device) as (events, collective_ends):
            for _ in range(steps):
                yield nullcontext
        found = [each for each in objects_of(object) if _holds_memory(type(each))]

        def of_type(kind: Any) -> list[Any]:
            return [each for each in found if isinstance(each, kind)]

        copying = (
            ddp for ddp in of_type(DistributedDataParallel) if not ddp.gradient_as_bucket_view
        )
        buckets = [size for ddp in copying for size in ddp_bucket_bytes(ddp)]
        held = {
            "parameters": of_type(nn.Parameter),
            "optimizer_state": optimizer_state(of_type(Optimizer)),
            "gradients": [parameter.grad for parameter in of_type(nn.Parameter)],
            "other": _outside_buckets(of_type(Tensor), buckets, self.device),
        }
        profiled = {event.address for event in events if event.size > 0}
        recent = {at: size for at, size in storages(held, self.device).items() if at in profiled}
        resident = bytes_by_category(held, sum(buckets), self.device, apart=recent)
        gradients = storages(held["gradients"], self.device)
        return replay(resident, events, collective_ends, gradients, still_held=recent)


def _outside_buckets(tensors: list[Tensor], sizes: list[int], device: torch.device) -> list[Tensor]:
    """A step under a dispatch mode leaves Python objects for DDP's buckets and their views."""
    viewed = storages([each for each in tensors if is_view(each)], device)
    if not (buckets := {address for address, size in viewed.items() if size in sizes}):
        return tensors
    return [each for each in tensors if buckets.isdisjoint(storages(each, device))]


def _holds_memory(kind: type) -> bool:
    """Other subclasses of Tensor, such as the compiler's fake ones, may have no memory."""
    holders = (nn.Parameter, Optimizer, DistributedDataParallel)
    return kind is Tensor or kind.__name__ == "DTensor" or issubclass(kind, holders)


# In the order of meters.METERS. Counting FLOPs is last, since an eager step may not fit.
SCRIPT_METERS: tuple[type[Meter[Any]], ...] = (
    EnergyMeter,
    ScriptMeter,
    CompileMeter,
    TraceMeter,
    NsysMeter,
    ScriptMemoryMeter,
    ScriptFlopsMeter,
)
