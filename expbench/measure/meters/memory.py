"""How much memory a rank's tensors take.

An accelerator's allocator keeps statistics. The CPU's does not, so on CPU one extra step runs under
the profiler, which sees every allocation, including those of compiled code.
"""

import pickle
from abc import ABC, abstractmethod

from expbench.compat.allocator import (
    cuda_snapshot,
    record_cuda_history,
)
from expbench.compat.devices import module_of
from expbench.launch.context import RankContext
from expbench.measure.meters.base import Measured, Meter
from expbench.measure.meters.timeline import peak_bytes
from expbench.measure.step import Steps
from expbench.results.facts import MemoryTimeline
from expbench.results.records import RankRecord
from expbench.results.warnings import no_memory_timeline
from expbench.system.machine import peak_rss_bytes


class PeakMeter(Meter[Measured], ABC):
    """The part of measuring peak memory that is the same for every kind of step."""

    _after_build_bytes: int | None = None

    def __init__(self, context: RankContext) -> None:
        super().__init__(context)
        self._is_profiled = self.job.profiler.memory and context.rank in self.job.profiled_ranks
        self._takes_snapshots = self._is_profiled and self.device.type == "cuda"
        if self.job.profiler.memory or self.device.type == "cpu":
            self.profiles = "peak memory" if self.device.type == "cpu" else "the memory timeline"
        self._record_history(True)  # so that running out of memory in warm-up can be explained

    @abstractmethod
    def timeline(self, step: Measured, record: RankRecord) -> Steps[MemoryTimeline]:
        """Runs further steps under the profiler, and returns their memory use over time."""

    def replays_cuda_graphs(self) -> bool:
        return self.job.compiler.uses_cuda_graphs

    def before_timed_steps(self) -> None:
        self._record_history(False)  # it slows every allocation
        # Autotuning inflates the peak in warm-up. But a CUDA graph allocates only at that time.
        if self.device.type != "cpu" and not self.replays_cuda_graphs():
            module_of(self.device).reset_peak_memory_stats(self.device)

    def after_timed_steps(self, step: Measured, record: RankRecord) -> None:
        memory = record.memory
        memory.rss_bytes, memory.after_build_bytes = peak_rss_bytes(), self._after_build_bytes
        self._read_peak(record)

    def _read_peak(self, record: RankRecord) -> None:
        memory = record.memory
        if self.device.type != "cpu":  # with its caching turned off, the allocator counts nothing
            memory.peak_bytes = module_of(self.device).max_memory_allocated(self.device) or None
            memory.reserved_bytes = module_of(self.device).max_memory_reserved(self.device) or None

    def profile(self, step: Measured, record: RankRecord) -> Steps[None]:
        if not self.profiles:
            return
        self.context.heartbeat.beat()
        self._record_history(True)
        timeline = yield from self.timeline(step, record)
        if self._takes_snapshots:
            self.context.services.save_snapshot(pickle.dumps(cuda_snapshot()))
        self._record_history(False)
        if self.device.type == "cpu":
            record.memory.peak_bytes = peak_bytes(timeline)
        if self.replays_cuda_graphs():
            record.warnings.append(no_memory_timeline())
        elif self._is_profiled:
            record.memory.timeline = timeline

    def _record_history(self, is_on: bool) -> None:
        if self._takes_snapshots:
            record_cuda_history(is_on)
