"""What ranks with whole parameters do around their segments: nothing, DDP's buckets, or ZeRO-1."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from expbench.config.strategies import TORCHS_BUCKET_MB
from expbench.prediction.event_costs import Costs
from expbench.prediction.events import Parameter, Segment
from expbench.prediction.timeline import Timeline

_FIRST_BUCKET_BYTES = 2**20  # torch's, unless a cap is given
_MASTER_ITEMSIZE = 4


class Unreplicated:
    """The base class has no data parallelism. The simulator calls its methods in this order."""

    def __init__(
        self, stages: Sequence[Sequence[Segment]], timeline: Timeline, costs: Costs
    ) -> None:
        """`stages` are this rank's."""
        self.timeline, self.memory = timeline, timeline.memory
        self.costs, self.job = costs, costs.job
        segments = [segment for stage in stages for segment in stage]
        self.parameters = list(dict.fromkeys(x for segment in segments for x in segment.parameters))
        self.trained = [each for each in self.parameters if each.trains]
        self.has_gradient: set[Parameter] = set()
        self._operator_s = costs.profile.operator_us / 1e6

    def allocate_weights(self) -> None:
        self.memory.allocate("parameters", (each.bytes for each in self.parameters))

    def allocate_old_gradients(self, key: str | None) -> None:
        """Those that the last step left."""
        self.memory.allocate("gradients", (each.bytes for each in self.trained), key)

    def accumulate_from_start(self) -> None:
        """For gradients that are zeroed in place of being freed."""
        self.allocate_old_gradients(None)
        self.has_gradient.update(self.trained)

    def updated_elements(self) -> list[float]:
        """The number of values in each tensor that this rank's optimizer updates."""
        return [each.elements for each in self.trained]

    def begin_pass(self, stage: Sequence[Segment], is_forward: bool, syncs: bool) -> None:
        """`syncs` says whether this microbatch's gradients are reduced, as the last's are."""

    def before(self, segment: Segment, is_forward: bool) -> None: ...

    def on_gradient(self, parameter: Parameter) -> None:
        if parameter in self.has_gradient:
            self.move(3 * parameter.used_bytes)
            self.memory.drop_gradient(parameter.used_bytes)
        else:
            self.has_gradient.add(parameter)
            self.memory.keep_gradient(parameter.used_bytes, parameter)

    def after(self, segment: Segment, is_forward: bool) -> None: ...

    def end_pass(self, stage: Sequence[Segment], is_forward: bool) -> None: ...

    def finish_backward(self) -> None: ...

    def finish_update(self) -> None: ...

    def move(self, size: float, launches: int = 1) -> None:
        """Reads and writes this many bytes in all."""
        seconds = self.costs.kernels.traffic_seconds(size)
        self.timeline.launch(launches * self._operator_s, "memory_bound", seconds)

    def gradient_itemsize(self, parameter: Parameter) -> int:
        """As the optimizer gets it."""
        return _MASTER_ITEMSIZE if self.job.has_master_copy else parameter.itemsize

    def ranks_of(self, parameter: Parameter) -> int:
        return self.costs.network.groups[axis_of(parameter)].ranks


def axis_of(parameter: Parameter) -> str:
    return "expert_shard" if parameter.is_expert else "shard"


class Replicated(Unreplicated):
    """torch's DDP, or the buckets that take its place beside tp, pp, ep and master weights."""

    def __init__(
        self, stages: Sequence[Sequence[Segment]], timeline: Timeline, costs: Costs
    ) -> None:
        super().__init__(stages, timeline, costs)
        job, options = self.job, self.job.parallelism
        self._is_torchs = job.wraps_in_ddp
        takes_all = self._is_torchs or job.has_master_copy
        self._bucketed = {  # the bytes of each parameter in its bucket
            each: each.elements * self.gradient_itemsize(each)
            for each in reversed(self.trained)
            if takes_all or self.ranks_of(each) > 1
        }
        self._has_views = options.bucket_views or not self._is_torchs
        self._cap = (options.bucket_cap_mb or TORCHS_BUCKET_MB) * 2**20
        self._has_small_first = self._is_torchs and options.bucket_cap_mb is None
        # One compiled graph gives all of its gradients at its end, and a split backward after it.
        is_split = self._is_torchs and job.compiler.optimize_ddp
        self._is_one_graph = costs.plan.compiles_root and not is_split
        self._overlaps = not (job.dims.pp > 1 and options.splits_backward)
        self._returned: list[Parameter] = []
        self._filling: dict[str, list[Parameter]] = defaultdict(list)
        self._filled, self._full = Counter[str](), list[list[Parameter]]()
        self._end, self._syncs = 0.0, False

    def allocate_weights(self) -> None:
        super().allocate_weights()
        if self._is_torchs or self.job.train.mode != "forward":
            buckets = [0]
            for size in self._bucketed.values():
                if buckets[-1] >= self._cap:
                    buckets.append(0)
                buckets[-1] += size
            self.memory.allocate("gradients", buckets)

    def allocate_old_gradients(self, key: str | None) -> None:
        apart = (x for x in self.trained if not (self._has_views and x in self._bucketed))
        self.memory.allocate("gradients", (each.bytes for each in apart), key)

    def begin_pass(self, stage: Sequence[Segment], is_forward: bool, syncs: bool) -> None:
        self._syncs = syncs

    def on_gradient(self, parameter: Parameter) -> None:
        if self._is_one_graph:
            self._returned.append(parameter)
        else:
            self._take(parameter)

    def end_pass(self, stage: Sequence[Segment], is_forward: bool) -> None:
        while self._returned:
            self._take(self._returned.pop(0))

    def finish_backward(self) -> None:
        for bucket in (*self._full, *self._filling.values()):
            self._reduce(bucket)
        for started in (self._full, self._filling, self._filled):
            started.clear()
        self.timeline.wait(self._end)
        if not self._has_views:
            self.move(2 * sum(self._bucketed.values()), len(self._bucketed))

    def _take(self, parameter: Parameter) -> None:
        is_taken = parameter in self._bucketed and (self._syncs or not self._is_torchs)
        if not is_taken or self._is_torchs:
            super().on_gradient(parameter)
        if not is_taken:
            return
        is_added = parameter in self.has_gradient and not self._is_torchs
        self.move(parameter.bytes + (2 if is_added else 1) * self._bucketed[parameter])
        self.has_gradient.add(parameter)
        if not self._is_torchs:
            self.memory.drop_gradient(parameter.used_bytes)
        elif self._has_views:
            self.memory.free(parameter)
        if self._syncs:
            self._fill(parameter)

    def _fill(self, parameter: Parameter) -> None:
        axis = axis_of(parameter)
        self._filling[axis].append(parameter)
        self._filled[axis] += self._bucketed[parameter]
        if self._filled[axis] >= (_FIRST_BUCKET_BYTES if self._has_small_first else self._cap):
            self._has_small_first, self._filled[axis] = False, 0
            if self._overlaps:
                self._reduce(self._filling.pop(axis))
            else:
                self._full.append(self._filling.pop(axis))

    def _reduce(self, bucket: list[Parameter]) -> None:
        options, size = self.job.parallelism, float(sum(self._bucketed[each] for each in bucket))
        if options.skips_collectives or not (self._is_torchs or self.ranks_of(bucket[0]) > 1):
            return
        if not self._is_torchs or options.comm_hook != "none":
            self.move((2 if options.comm_hook == "none" else 3) * size)
        if options.comm_hook == "powersgd":
            size = sum(2 * math.sqrt(x.elements) * x.itemsize for x in bucket)
            size *= options.powersgd_rank
        elif options.comm_hook != "none":
            size = 2 * sum(each.elements for each in bucket)
        self._end = max(self._end, self.timeline.start("all_reduce", axis_of(bucket[0]), size))


class ZeroRedundant(Replicated):
    """Each parameter is updated by one rank, which then broadcasts it."""

    def updated_elements(self) -> list[float]:
        """Those of the rank that gets the most, when each tensor goes to the one with the least."""
        updated: list[float] = []
        for axis in dict.fromkeys(map(axis_of, self.trained)):
            sizes = sorted((x.elements for x in self.trained if axis_of(x) == axis), reverse=True)
            ranks = min(self.costs.network.groups[axis].ranks, len(sizes))
            loads: list[tuple[int, tuple[int, ...]]] = [(0, ())] * ranks
            for size in sizes:
                total, own = loads[0]
                heapq.heapreplace(loads, (total + size, (*own, size)))
            updated += max(loads)[1]
        return updated

    def finish_update(self) -> None:
        ends = [self.timeline.start("broadcast", axis_of(x), x.bytes) for x in self.trained]
        self.timeline.wait(max(ends, default=0.0))


class SlicedMaster(Replicated):
    """ZeRO-1 with master weights: each rank updates a slice of every parameter."""

    def updated_elements(self) -> list[float]:
        return [each.elements / self.ranks_of(each) for each in self.trained]

    def finish_update(self) -> None:
        ends = [self.timeline.start("all_gather", axis_of(x), x.bytes) for x in self.trained]
        self.timeline.wait(max(ends, default=0.0))
