"""The memory of one of expbench's own steps."""

import torch
from torch.profiler import record_function

from expbench.compat.allocator import (
    recording_allocations,
)
from expbench.launch.context import RankContext
from expbench.measure.meters.memory import PeakMeter
from expbench.measure.meters.timeline import bytes_by_category, replay, storages
from expbench.measure.optimizers import optimizer_state
from expbench.measure.out_of_memory import MemoryExplainer
from expbench.measure.step import Steps
from expbench.models.longest import find_longest, may_vary_in_size
from expbench.models.sources import Loaded
from expbench.models.workload import Workload
from expbench.results.facts import MemoryTimeline
from expbench.results.records import RankRecord
from expbench.results.warnings import peak_of_smaller_batches
from expbench.train.engine.step import TrainStep
from expbench.train.parallel.mesh import gather_objects


class MemoryMeter(PeakMeter[TrainStep]):
    """With a dataset, the peak is measured on its longest samples, even if no step drew them."""

    def __init__(self, context: RankContext) -> None:
        super().__init__(context)
        self._explainer = MemoryExplainer()

    def before_parallelism(self, workload: Workload) -> None:
        self._profiles_a_step = self.profiles is not None
        self._may_vary = may_vary_in_size(workload, self.job)
        if self._may_vary:
            self.profiles = "peak memory"

    def before_warm_up(self, step: TrainStep) -> None:
        if self.device.type == "cpu":
            self._after_build_bytes = sum(resident_bytes(step, self.device).values())
        else:
            self._after_build_bytes = torch.accelerator.memory_allocated(self.device) or None
        if self.job.train.warmup and self.job.train.mode != "forward":
            self._explainer.lines.start()  # it stops at the first backward

    def before_timed_steps(self) -> None:
        self._explainer.lines.stop()
        super().before_timed_steps()

    def on_failure(self, error: Exception) -> None:
        if snapshot := self._explainer.explain(error):
            self.context.services.save_snapshot(snapshot)

    def profile(self, step: TrainStep, record: RankRecord) -> Steps[None]:
        self._longest = self._find_longest(step, record) if self._may_vary else None
        # Under a compiler, the first step with a new shape compiles again.
        if self._longest and (self.device.type != "cpu" or self.job.compiler.backend):
            record.memory.peak_bytes = None  # in case it does not fit
            self.context.save(record)
            self._queue_longest(step)
            step()
            self._read_peak(record)
        if self._profiles_a_step:
            yield from super().profile(step, record)

    def timeline(self, step: TrainStep, record: RankRecord) -> Steps[MemoryTimeline]:
        self._queue_longest(step)
        step.zero_grad()
        resident = resident_bytes(step, self.device)
        with recording_allocations(self.device) as found:
            yield record_function
            gradients = storages([parameter.grad for parameter in step.parameters], self.device)
            step.zero_grad()
        # FSDP1 frees its flat gradients only in the next step.
        return replay(resident, *found, gradients, still_held=gradients)

    def _find_longest(self, step: TrainStep, record: RankRecord) -> Loaded | None:
        """The largest batch that any rank has found. Every rank returns the same one."""
        found, is_certain = find_longest(step.workload, self.job, self.context.rank)
        if not is_certain:
            record.warnings.append(peak_of_smaller_batches("time to read the whole dataset"))
        own = max(filter(None, [found, step.batches.largest]), key=lambda each: each.elements)
        holder = int(self.context.peers.gather([own.elements], torch.int64).argmax())
        return gather_objects(own if self.context.rank == holder else None)[holder]

    def _queue_longest(self, step: TrainStep) -> None:
        if self._longest:
            step.batches.train_next_on(self._longest)


def resident_bytes(step: TrainStep, device: torch.device) -> dict[str, int]:
    """What stays allocated from one step to the next, by category."""
    held = {
        "parameters": list(step.model.module.parameters()),
        "optimizer_state": optimizer_state(step.optimizers),
        "other": [
            step.batches.resident(),
            [vars(module) for module in step.model.module.modules()],
            step.model.hidden_state(),
            step.input_copy,
        ],
    }
    return bytes_by_category(held, sum(step.model.bucket_bytes() or []), device)
