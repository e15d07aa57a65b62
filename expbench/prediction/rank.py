"""One simulated pipeline rank: its passes over its stages, and its update."""

from collections.abc import Sequence

from expbench.config.schema import Job
from expbench.prediction.event_costs import Costs
from expbench.prediction.events import Gradient, Operator, Parameter, Recording, Segment
from expbench.prediction.flat_shards import FlatSharded
from expbench.prediction.replicas import Replicated, SlicedMaster, Unreplicated, ZeroRedundant
from expbench.prediction.requests import Moment
from expbench.prediction.shards import Sharded
from expbench.prediction.timeline import Timeline
from expbench.train.parallel.pipeline.balance import Action

_OLD_GRADIENTS = "the last step's gradients"
_UNPLAYED = "the activations of microbatches that are not played"


class Rank:
    def __init__(
        self,
        stages: dict[int, list[Segment]],
        recording: Recording,
        costs: Costs,
        microbatches: int,
    ) -> None:
        """`microbatches` is how many of the job's are played."""
        self._microbatches = microbatches
        self._stages, self._costs, self._update = stages, costs, recording.update
        self._job = job = costs.job
        self.timeline = timeline = Timeline(costs.profile, costs.network)
        self.strategy = _strategy(job)(list(stages.values()), timeline, costs)
        self._offloads = job.parallelism.offloads and not costs.profile.is_cpu
        self._updated = self.strategy.updated_elements()
        self._state_itemsize = max(
            map(self.strategy.gradient_itemsize, self.strategy.trained), default=1
        )
        self._updated_share = sum(self._updated) / self._update.elements
        if job.parallelism.shards_parameters:
            self._syncs_always = job.dims.pp == 1 and not recording.skips_sync
        else:
            self._syncs_always = recording.syncs_every_microbatch
        self._most_microbatches_held = 0
        self._logged: set[tuple[int, int]] = set()  # stages and microbatches
        # A tied weight's gradient is completed in one stage, and the others have one too.
        self._incomplete = {n: _without_gradient_event(stage) for n, stage in stages.items()}

        self._allocate_at_start(recording)

    def _allocate_at_start(self, recording: Recording) -> None:
        job, memory = self._job, self.timeline.memory
        self.strategy.allocate_weights()
        buffers = recording.buffer_bytes / job.dims.pp
        memory.allocate("other", [recording.batch_bytes * job.microbatches, buffers])
        if job.dims.pp > 1:
            for stage in self._stages.values():
                # torch keeps a buffer for each microbatch's activations, and one for its gradients.
                following = recording.segments[recording.segments.index(stage[-1]) + 1 :][:1]
                received = sum(segment.received_bytes for segment in (stage[0], *following))
                memory.allocate("other", [received * job.microbatches])
        if recording.never_frees_gradients:
            self.strategy.accumulate_from_start()
        memory.mark(Moment.STATE)
        if not self._offloads:
            memory.allocate("optimizer_state", self._like_updated(self._update.state_bytes))
        memory.mark(Moment.STEP)
        if recording.keeps_gradients and not recording.never_frees_gradients:
            self.strategy.allocate_old_gradients(_OLD_GRADIENTS)

    def _like_updated(self, size: float) -> list[float]:
        """Tensors shaped like this rank's updated ones, given their bytes for the whole model."""
        per_element = size / self._update.elements
        copies = max(1, round(per_element / self._state_itemsize))
        return [x * per_element / copies for x in self._updated for _ in range(copies)]

    def run(self, action: Action) -> None:
        stage, timeline, job = self._stages[action.stage], self.timeline, self._job
        is_forward, is_last = action.kind == "F", action.microbatch == self._microbatches - 1
        if job.dims.pp > 1:
            timeline.launch(self._costs.profile.pipeline_us / 1e6)
        if action.kind == "I":
            for segment in reversed(stage):
                share = 1 - self._weights_share(segment)
                for work, _ in self._costs.stretches(segment, False):
                    timeline.run(work.share(share))
            return
        memory = timeline.memory
        memory.enter((action.stage, action.microbatch), self._is_logged(action, is_last))
        if not is_forward:
            memory.free(_OLD_GRADIENTS)
        self.strategy.begin_pass(stage, is_forward, is_last or self._syncs_always)
        for segment in stage if is_forward else reversed(stage):
            self._run_segment(segment, is_forward, action.kind == "W")
        if is_forward:
            for segment in stage:
                memory.free_cache(segment)
            if is_last:
                self._hold_unplayed(action.stage)
        else:
            for parameter in self._incomplete[action.stage]:
                self.strategy.on_gradient(parameter)
        self.strategy.end_pass(stage, is_forward)
        if self._syncs_always and not (is_forward or is_last):
            self.strategy.finish_backward()
        if not is_forward or job.train.mode == "forward":
            memory.end_microbatch()
            memory.free((_UNPLAYED, action.stage))
        memory.leave()

    def _hold_unplayed(self, stage: int) -> None:
        """A schedule that runs every forward first holds the activations of all microbatches."""
        job, memory = self._job, self.timeline.memory
        if job.parallelism.schedule in ("gpipe", "looped_bfs") and job.train.mode != "forward":
            size = memory.microbatch_bytes * (job.microbatches - self._microbatches)
            memory.allocate("activations", [size], (_UNPLAYED, stage))

    def _is_logged(self, action: Action, is_last: bool) -> bool:
        """The allocator sees the microbatches that fill a pipeline, one more, and the last."""
        if action.kind == "F":
            held = self.timeline.memory.microbatches_held + 1
            self._most_microbatches_held = max(self._most_microbatches_held, held)
            if action.microbatch <= self._most_microbatches_held or is_last:
                self._logged.add((action.stage, action.microbatch))
        return (action.stage, action.microbatch) in self._logged

    def send(self, size: int, source: int, target: int) -> float:
        network, timeline = self._costs.network, self.timeline
        group = network.between_stages(source, target)
        if group.ranks == 1:
            return timeline.device
        end = timeline.transfer(
            f"to {target}", group, network.seconds("send_recv", group, size), None
        )
        if self._job.parallelism.schedule == "1f1b":  # which waits for its sends
            timeline.wait(end)
        return end

    def update(self) -> None:
        job, timeline, strategy = self._job, self.timeline, self.strategy
        timeline.memory.mark(Moment.UPDATE)
        if not self._update.events:
            return
        elements, kernels = sum(self._updated), self._costs.kernels
        if job.has_master_copy:  # a rank clips all of its gradients, and not only its slices
            elements = sum(each.elements for each in strategy.trained)
        gradient_bytes = elements * self._state_itemsize
        passes = 3 if job.train.clip_norm else 0  # one to find the norm, and two to scale
        if job.train.precision == "fp16" or (
            job.train.precision == "pure_fp16" and job.has_master_copy
        ):
            passes += 2  # to unscale
        timeline.launch(0.0, "optimizer", kernels.traffic_seconds(passes * gradient_bytes))

        works = [stretch.work for stretch in self._costs.of_events(self._update.events)]
        count, profile = len(strategy.trained), self._costs.profile
        host = sum(work.host for work in works) * count / self._update.parameters
        has_dtensors = job.parallelism.shards_parameters or job.dims.tp > 1
        host += count * (profile.operator_us + has_dtensors * profile.dispatch_us) / 1e6
        seconds = sum(work.device for work in works) * self._updated_share
        if self._offloads:
            size = sum(x.bytes for x in self._update.events if isinstance(x, Operator))
            seconds = size * self._updated_share / profile.host_memory_gb_s / 1e9
        else:
            timeline.memory.borrow("temporary", self._scratch(max(x.usage.peak for x in works)))
        timeline.spend(host, seconds, max(host, seconds))
        timeline.seconds["optimizer"] += seconds
        strategy.finish_update()

    def _scratch(self, size: int) -> list[float]:
        """A foreach optimizer's temporaries are for all parameters, and another's for one."""
        if any(getattr(x, "name", "").startswith("_foreach") for x in self._update.events):
            return self._like_updated(size)
        return [size / self._job.dims.shard if self._job.parallelism.shards_parameters else size]

    def _run_segment(self, segment: Segment, is_forward: bool, is_for_weights: bool) -> None:
        self.strategy.before(segment, is_forward)
        share = self._weights_share(segment) if is_for_weights else 1
        for work, gradient in self._costs.stretches(segment, is_forward):
            self.timeline.run(work.share(share) if is_for_weights else work)
            self.timeline.memory.run(work.usage, segment)
            if gradient is not None:
                self.strategy.on_gradient(segment.parameters[gradient])
        self.strategy.after(segment, is_forward)

    def _weights_share(self, segment: Segment) -> float:
        """Half of backward's matmuls are for the weights' gradients."""
        works = [stretch.work for stretch in self._costs.stretches(segment, False)]
        matmuls = sum(work.seconds.get("matmul", 0.0) for work in works)
        return matmuls / 2 / (sum(work.device for work in works) or 1)


def _strategy(job: Job) -> type[Unreplicated]:
    strategy = job.parallelism.strategy
    if strategy.shards_parameters:
        return FlatSharded if job.parallelism.data == "fsdp1" else Sharded
    if strategy.shards_optimizer_only:
        return SlicedMaster if job.has_master_copy else ZeroRedundant
    if strategy.uses_ddp or job.has_master_copy:
        return Replicated
    return Unreplicated


def _without_gradient_event(stage: Sequence[Segment]) -> list[Parameter]:
    layers = [segment for segment in stage if not segment.is_block]
    completed = {
        layer.parameters[event.parameter]
        for layer in layers
        for event in layer.backward
        if isinstance(event, Gradient)
    }
    used = (x for layer in layers for x in layer.parameters if x.is_shared)
    return [each for each in dict.fromkeys(used) if each.trains and each not in completed]
