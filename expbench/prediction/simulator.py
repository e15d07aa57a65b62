"""Playing a recording as a whole step: its microbatches, its pipeline and its data parallelism."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from expbench.config.hardware import Profile
from expbench.config.keys import updated
from expbench.config.schema import Job
from expbench.prediction.event_costs import Costs
from expbench.prediction.events import Parameter, Recording, Segment, Unmodelled
from expbench.prediction.rank import Rank
from expbench.prediction.timeline import Timeline
from expbench.train.parallel.pipeline import trace
from expbench.train.parallel.pipeline.balance import Action, in_causal_order
from expbench.train.parallel.pipeline.plan import cut_model
from expbench.train.parallel.pipeline.segment_costs import SegmentCosts
from expbench.train.parallel.pipeline.stages import planned_actions, ranks_of_stages

# Beyond these, a simulation would take minutes.
MAX_SEGMENTS, MAX_PIPELINE_SEGMENTS, MAX_SEGMENTS_TIMES_RANKS = 4096, 512, 8500
_FEW_ROUNDS = 3  # of a microbatch for each rank, after which every schedule has filled its pipeline


def simulate(job: Job, profile: Profile, recording: Recording) -> list[Timeline]:
    """Returns a timeline for each pipeline rank. They all end at the same time."""
    _check_size(job, recording)
    costs = Costs(job, profile)
    stages = _stages(recording.segments, costs)
    few = _FEW_ROUNDS * job.dims.pp
    if job.dims.pp == 1 or job.microbatches <= 3 * few:
        return _step(stages, recording, costs, job.microbatches)
    # Once a pipeline is full, each further microbatch adds the same time.
    shorter, longer = (_step(stages, recording, costs, count) for count in (few, 2 * few))
    for before, timeline in zip(shorter, longer, strict=True):
        timeline.repeat(before.seconds, job.microbatches / few - 2)
    return longer


def _check_size(job: Job, recording: Recording) -> None:
    segments, ranks = len(recording.segments), job.dims.pp
    most = (
        min(MAX_PIPELINE_SEGMENTS, MAX_SEGMENTS_TIMES_RANKS // ranks) if ranks > 1 else MAX_SEGMENTS
    )
    if segments > most:
        raise Unmodelled(
            f"The step calls {segments:,} blocks and layers, and a prediction with parallelism.pp="
            f"{ranks} takes {most:,} at most: predict a shallower model or a shorter pipeline."
        )


def _step(
    stages: Sequence[list[Segment]], recording: Recording, costs: Costs, microbatches: int
) -> list[Timeline]:
    """A pipeline may play fewer microbatches than the job has. Its memory is still the job's."""
    job = costs.job
    owners = ranks_of_stages(job) if job.dims.pp > 1 else [0]
    ranks = []
    for pp_rank in range(job.dims.pp):
        own = {n: stage for n, stage in enumerate(stages) if owners[n] == pp_rank}
        ranks.append(Rank(own, recording, costs, microbatches))
    if job.dims.pp > 1:
        _run_pipeline(ranks, stages, updated(job, {"train.microbatches": microbatches}))
    else:
        _accumulate(ranks[0], job)
    for rank in ranks:
        rank.strategy.finish_backward()
    _sum_tied_gradients(ranks, costs)
    for rank in ranks:
        rank.update()
    end = max(rank.timeline.device for rank in ranks)
    for rank in ranks:
        rank.timeline.wait(end, "bubble")
    return [rank.timeline for rank in ranks]


def _accumulate(rank: Rank, job: Job) -> None:
    """The microbatches between the third and the last take as long as the third."""
    count, timeline = job.microbatches, rank.timeline
    for number in sorted({*range(min(count, 3)), count - 1}):
        before = dict(timeline.seconds)
        for kind in "F" if job.train.mode == "forward" else "FB":
            rank.run(Action(0, kind, number))
        if number == 2:
            timeline.repeat(before, max(0, count - 4))


def _run_pipeline(ranks: Sequence[Rank], stages: Sequence[Sequence[Segment]], job: Job) -> None:
    owners, arrivals = ranks_of_stages(job), dict[Action, float]()
    for pp_rank, action in in_causal_order(planned_actions(job), len(stages)):
        rank = ranks[pp_rank]
        if source := action.source(len(stages)):
            rank.timeline.wait(arrivals.pop(source), "bubble")
        rank.run(action)
        target = action.stage + (1 if action.kind == "F" else -1)
        if action.kind != "W" and 0 <= target < len(stages):
            size = stages[max(target, action.stage)][0].received_bytes
            arrivals[action.result] = rank.send(size, pp_rank, owners[target])


def _stages(segments: list[Segment], costs: Costs) -> list[list[Segment]]:
    """Cuts where the job would, with predicted times in place of the ones that it would measure."""
    if costs.job.dims.pp == 1:
        return [segments]
    network, layers = costs.network, segments[:-1]  # the loss goes with the last of them
    forward = [1000 * costs.seconds(segment, is_forward=True) for segment in segments]
    backward = [1000 * costs.seconds(segment, is_forward=False) for segment in segments]
    for times in (forward, backward):
        times[-2:] = [sum(times[-2:])]
    sizes = [segment.received_bytes for segment in layers]
    group = network.between_stages(0, costs.job.dims.pp - 1)
    transfers = {size: 1000 * network.seconds("send_recv", group, size) for size in set(sizes)}
    starts, _ = cut_model(
        [trace.Segment(x.name, 0, {p.name: p.elements for p in x.parameters}) for x in layers],
        [segment.name for segment in layers if segment.is_block],
        costs.job,
        lambda: SegmentCosts(forward, backward, sizes, [transfers[size] for size in sizes]),
        None,
    )
    return [segments[first:end] for first, end in pairwise([*starts, len(segments)])]


def _sum_tied_gradients(ranks: Sequence[Rank], costs: Costs) -> None:
    holders: dict[Parameter, list[int]] = defaultdict(list)
    for pp_rank, rank in enumerate(ranks):
        for parameter in rank.strategy.trained:
            holders[parameter].append(pp_rank)
    for parameter, pp_ranks in holders.items():
        if len(pp_ranks) > 1:
            is_sharded = costs.job.parallelism.shards_parameters
            size = parameter.bytes / (costs.job.dims.shard if is_sharded else 1)
            group = costs.network.between_stages(pp_ranks[0], pp_ranks[-1])
            timelines = [ranks[pp_rank].timeline for pp_rank in pp_ranks]
            start = max(timeline.device for timeline in timelines)
            for timeline in timelines:
                timeline.wait(start, "bubble")
                timeline.wait(start + costs.network.seconds("all_reduce", group, size))
