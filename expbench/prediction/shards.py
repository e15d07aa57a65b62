"""What FSDP does around a rank's segments, with the buffers and the prefetch of fully_shard."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

from expbench.prediction.event_costs import Costs
from expbench.prediction.events import LOSS, Parameter, Segment
from expbench.prediction.network import Group
from expbench.prediction.replicas import Unreplicated, axis_of
from expbench.prediction.timeline import Timeline
from expbench.train.parallel.dtypes import mixed_dtypes

REDUCE_INPUT = "the input of the latest reduce-scatter"  # FSDP keeps only one


@dataclass(eq=False)
class Unit:
    """Parameters that are gathered and reduced together."""

    parameters: list[Parameter]
    axis: str
    ranks: int
    gathered_sizes: list[int]  # the bytes of each parameter
    is_gathered: bool = False
    arrives_at: float | None = None  # while its all-gather is under way
    has_sharded_gradient: bool = False

    @property
    def gathered_bytes(self) -> int:
        return sum(self.gathered_sizes)


class Sharded(Unreplicated):
    def __init__(
        self, stages: Sequence[Sequence[Segment]], timeline: Timeline, costs: Costs
    ) -> None:
        super().__init__(stages, timeline, costs)
        job, options = self.job, self.job.parallelism
        self._plan, self._in_pipeline = costs.plan, job.dims.pp > 1
        self._is_blocking = costs.profile.is_cpu  # which has no streams
        self._offloads = options.offloads and not costs.profile.is_cpu
        reduce_dtype = mixed_dtypes(options)[1]
        self._reduce_itemsize = reduce_dtype.itemsize if reduce_dtype else None
        self._per_parameter_s = costs.profile.fsdp_us / 1e6

        self._roots: dict[Segment, list[Unit]] = {}  # by a stage's first segment
        self._blocks: dict[str, list[Unit]] = {}
        # SimpleFSDP has no units, and its compiled buckets are taken to be the blocks.
        has_block_units = self._plan.shards_blocks or options.strategy.gathers_in_graph
        for stage in stages:
            blocks = [segment for segment in stage if segment.is_block and has_block_units]
            inside = set()
            for segment in blocks:
                name = segment.name.partition("@")[0]
                own = [each for each in segment.parameters if each.name.startswith(f"{name}.")]
                self._blocks[segment.name] = self._blocks.get(name) or self._units(own)
                inside.update(own)
            others = dict.fromkeys(x for segment in stage for x in segment.parameters)
            self._roots[stage[0]] = self._units([each for each in others if each not in inside])
        self._upcoming: deque[Unit] = deque()  # in backward
        self._next_block: dict[str, list[Unit]] = {}  # in this pass, where ep prefetches it
        self._copied_at = deque([0.0, 0.0], maxlen=2)
        self._copied_out: Unit | None = None  # the unit whose all-gather's buffer is still kept
        self._reduces = True  # in this pass, rather than after a later one
        self._widened: set[Parameter] = set()
        self._reduce_end = self._end = 0.0

    def allocate_weights(self) -> None:
        if not self._offloads:
            self.memory.allocate(
                "parameters", (x.bytes / self.ranks_of(x) for x in self.parameters)
            )

    def allocate_old_gradients(self, key: str | None) -> None:
        if not self._offloads:
            sizes = (sum(x.bytes for x in u.parameters if x.trains) / u.ranks for u in self._all())
            self.memory.allocate("gradients", sizes, key, "reduce_scatter")

    def accumulate_from_start(self) -> None:
        self.allocate_old_gradients(None)
        for unit in self._all():
            unit.has_sharded_gradient = True

    def updated_elements(self) -> list[float]:
        return [each.elements / self.ranks_of(each) for each in self.trained]

    def begin_pass(self, stage: Sequence[Segment], is_forward: bool, syncs: bool) -> None:
        self._reduces = syncs and not self._in_pipeline
        self._copied_at.extend([self.timeline.device] * 2)
        order = stage if is_forward else [each for each in reversed(stage) if each.backward]
        names = [segment.name for segment in order if segment.name in self._blocks]
        if self._plan.prefetches_blocks:
            self._next_block = {name: self._blocks[after] for name, after in pairwise(names)}
        if is_forward:
            for unit in self._roots[stage[0]]:
                self._gather(unit, is_forward)
        else:
            self._upcoming = deque(unit for name in names for unit in self._blocks[name])

    def before(self, segment: Segment, is_forward: bool) -> None:
        if segment.name == LOSS:
            self._release_gather_buffer()
            if self._plan.reshards_root:
                for unit in chain(*self._roots.values()):
                    self._reshard(unit)
            return
        if is_forward or segment.backward:
            for unit in self._blocks.get(segment.name, ()):
                self._gather(unit, is_forward)
                if not is_forward:
                    self._upcoming.popleft()
        if not is_forward and self._upcoming:
            self._start_gather(self._upcoming[0], None)
        for unit in self._next_block.get(segment.name, ()):
            self._start_gather(unit, None)

    def on_gradient(self, parameter: Parameter) -> None:
        super().on_gradient(parameter)
        if not self._reduces and (wider := self._reduced_bytes(parameter) - parameter.used_bytes):
            self.move(parameter.used_bytes + 2 * wider)  # they add up in the dtype of the reduction

    def after(self, segment: Segment, is_forward: bool) -> None:
        for unit in reversed(self._blocks.get(segment.name, ())):
            if is_forward and self._plan.reshards_blocks:
                self._reshard(unit)
            elif not is_forward:
                self._after_backward(unit)

    def end_pass(self, stage: Sequence[Segment], is_forward: bool) -> None:
        self._release_gather_buffer()
        if not is_forward:
            for unit in self._roots[stage[0]]:
                self._after_backward(unit)
            self._wait_for_reductions()

    def finish_backward(self) -> None:
        if self._in_pipeline:
            for unit in self._all():
                self._reduce(unit)
            self._wait_for_reductions()

    def _all(self) -> list[Unit]:
        return list(dict.fromkeys(chain(*self._roots.values(), *self._blocks.values())))

    def _units(self, parameters: list[Parameter]) -> list[Unit]:
        in_float8 = self._plan.gathers_in_float8
        units = []
        for axis in dict.fromkeys(map(axis_of, parameters)):
            own = [each for each in parameters if axis_of(each) == axis]
            sizes = [x.elements if x.is_float8 and in_float8 else x.used_bytes for x in own]
            units.append(Unit(own, axis, self.ranks_of(own[0]), sizes))
        return units

    def _start_gather(self, unit: Unit, after: float | None) -> None:
        if unit.is_gathered or unit.arrives_at is not None:
            return
        timeline, size = self.timeline, unit.gathered_bytes
        shards = sum(each.bytes for each in unit.parameters) / unit.ranks
        if self._offloads:
            after = self._cross_to_host(shards, after)
        unit.arrives_at = after or 0.0
        if unit.ranks > 1:
            self.memory.allocate("parameters", [size], (unit, "buffer"), "all_gather")
            self.memory.borrow("parameters", [self.costs.scratch_bytes("all_gather", size)])
            self.move(shards + size / unit.ranks)
            after = None if self._is_blocking else after
            unit.arrives_at = timeline.start("all_gather", unit.axis, size, after)
            timeline.wait(unit.arrives_at if self._is_blocking else 0.0)

    def _gather(self, unit: Unit, is_forward: bool) -> None:
        if unit.is_gathered:
            return
        # In forward, the host runs ahead, and an all-gather waits only for the buffer of the
        # last one but one to be free.
        self._start_gather(unit, self._copied_at[0] if is_forward else None)
        self.timeline.launch(len(unit.parameters) * self._per_parameter_s)
        self.timeline.wait(unit.arrives_at or 0.0)
        self._copy_out(unit, is_forward)
        self._copied_at.append(self.timeline.device)
        unit.is_gathered, unit.arrives_at = True, None

    def _copy_out(self, unit: Unit, is_forward: bool) -> None:
        self._release_gather_buffer()
        self.memory.allocate("parameters", unit.gathered_sizes, unit)
        self.move(2 * unit.gathered_bytes)
        self._copied_out = unit
        if not is_forward:
            self._release_gather_buffer()

    def _release_gather_buffer(self) -> None:
        self.memory.free((self._copied_out, "buffer"))
        self._copied_out = None

    def _reshard(self, unit: Unit) -> None:
        self.memory.free(unit)
        unit.is_gathered = False

    def _after_backward(self, unit: Unit) -> None:
        if self._reduces:
            self._reduce(unit)
            return
        if not self._in_pipeline:
            self._reshard(unit)
        # Microbatches that are not reduced add up in the dtype of the reduction.
        for parameter in unit.parameters:
            is_narrow = self._reduced_bytes(parameter) != parameter.used_bytes
            if is_narrow and parameter in self.has_gradient and parameter not in self._widened:
                self._widened.add(parameter)
                wide = [self._reduced_bytes(parameter)]
                self.memory.allocate("gradients", wide, (parameter, "wide"))
                self.memory.free(parameter)

    def _reduce(self, unit: Unit) -> None:
        timeline, memory = self.timeline, self.memory
        self._reshard(unit)
        timeline.wait(self._reduce_end)
        memory.free(REDUCE_INPUT)
        ready = [each for each in unit.parameters if each in self.has_gradient]
        self.has_gradient.difference_update(ready)
        size = sum(map(self._reduced_bytes, ready))
        if not ready:
            return
        unsharded = size if self._widened else sum(each.used_bytes for each in ready)
        timeline.launch(len(ready) * self._per_parameter_s)
        memory.allocate("temporary", [size], REDUCE_INPUT)
        self.move(unsharded + size)
        # A loop variable of torch's foreach_reduce holds the last gradient until it returns.
        held = ready[-1:] if unit.ranks > 1 and self.job.parallelism.data == "fsdp" else []
        self._free_gradients(ready[: len(ready) - len(held)])

        shards = sum(each.bytes for each in ready) / unit.ranks
        is_added = unit.has_sharded_gradient or self._offloads
        memory.allocate("gradients", [shards], (unit, "gradient", is_added), "reduce_scatter")
        if unit.ranks > 1:
            memory.borrow("temporary", [self.costs.scratch_bytes("reduce_scatter", size)])
        end = self._reduce_end = timeline.start("reduce_scatter", unit.axis, size)
        end = timeline.start("all_reduce", "replicate", size / unit.ranks, end)
        self._end = max(self._end, self._cross_to_host(shards, end) if self._offloads else end)
        timeline.wait(self._end if self._is_blocking else 0.0)
        if is_added:
            self.move(3 * shards, len(ready))
            memory.free((unit, "gradient", is_added))
        unit.has_sharded_gradient = True
        self._free_gradients(held)

    def _free_gradients(self, parameters: Sequence[Parameter]) -> None:
        for parameter in parameters:
            self.memory.free(parameter)
            self.memory.free((parameter, "wide"))

    def _wait_for_reductions(self) -> None:
        self.timeline.wait(self._end)
        self.memory.free(REDUCE_INPUT)

    def _reduced_bytes(self, parameter: Parameter) -> int:
        return parameter.elements * (self._reduce_itemsize or parameter.used_itemsize)

    def _cross_to_host(self, size: float, after: float | None) -> float:
        profile = self.costs.profile
        gb_s = min(profile.host_link_gb_s or profile.host_memory_gb_s, profile.host_memory_gb_s)
        return self.timeline.transfer("host", Group(1, 1), size / gb_s / 1e9, after)
