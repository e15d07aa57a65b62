"""Writing the work of a script's timed steps into a rank's record. Every rank takes part."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from expbench.config.warnings import unused_setting
from expbench.launch.context import RankContext
from expbench.measure.optimizers import parameters_of
from expbench.results import warnings
from expbench.results.facts import ModelFacts
from expbench.results.records import RankRecord
from expbench.script.counting import count, feeding_fetches
from expbench.script.observer import weights
from expbench.script.observer.calls import has_sequence_first_layer
from expbench.script.observer.records import StepRecord
from expbench.script.step import ScriptStep
from expbench.script.totals import RankWork, combine


def record_work(context: RankContext, step: ScriptStep, record: RankRecord) -> None:
    job, timed = context.job, step.timed
    ranks = context.peers.gather_objects(_rank_work(step, _models(context, step)))
    work = combine(ranks, are_joined=dist.is_initialized())

    def share(total: float | None) -> float | None:
        """This rank's share of one step, because the summary adds up the ranks."""
        return total / len(timed) / len(ranks) if total else None

    counted, first_call = work.counted, next(iter(timed[0].calls), None)
    record.samples_per_step, record.tokens_per_step = share(counted.samples), share(counted.tokens)
    record.positions_per_step = share(counted.positions)
    shape = counted.sample_shape if counted.samples else None
    record.model = ModelFacts(
        parameters=work.parameters,
        tokens_per_sample=job.script.tokens_per_sample,
        input_shapes=[list(each) for each in first_call.shapes] if first_call else None,
        sample_shapes=[list(shape)] if shape else [],
        loader_workers=max((x.source.workers for x in feeding_fetches(timed)), default=None),
        step_inputs=_digest_of_inputs(timed),
    )
    if job.processes > 1 and not dist.is_initialized():
        record.warnings.append(warnings.no_process_group(job.processes))
    if dist.is_initialized() and (group := dist.get_world_size()) > job.processes:
        record.warnings.append(warnings.ranks_without_steps(job.processes, group))
    if work.repeats_data:
        record.warnings.append(warnings.same_batch_on_every_rank())
    if not (counted.samples or job.script.samples_per_step or job.script.samples_per_rank):
        if not counted.tokens:
            record.warnings.append(warnings.uncounted_samples())
        if job.script.tokens_per_sample:
            reason = "without a count of samples"
            record.warnings.append(unused_setting("script.tokens_per_sample", reason))


def _models(context: RankContext, step: ScriptStep) -> list[nn.Module]:
    """Searching all objects takes 0.1 s, so later launches use the called modules if they can."""
    called = list(step.observer.calls.trained)
    is_enough = {call.callee for call in step.inspected.calls} <= set(map(id, called))
    return called if is_enough and not context.is_first_launch else step.models()


def _rank_work(step: ScriptStep, models: Sequence[nn.Module]) -> RankWork:
    observer, inspected = step.observer, step.inspected
    calls, fetches = inspected.calls, feeding_fetches([inspected])
    return RankWork(
        counted=count(step.timed, is_sequence_first=has_sequence_first_layer(models)),
        parameters=weights.count_parameters(models, parameters_of(observer.updates.optimizers)),
        inputs=_values(call.checksum for call in calls),
        fetched=_values(fetch.checksum for fetch in fetches),
        weights=_values(observer.calls.weights.get(call.callee) for call in calls[:1]),
        declared_replicas=weights.declared_replicas(models),
        has_distributed_weights=weights.has_distributed_weights(models),
        takes_activations=any(call.takes_activations for call in calls[:1]),
        has_part_of_each_sequence=_has_part_of_each_sequence(inspected),
    )


def _values(checksums: Iterable[Any]) -> tuple[str, ...]:
    """The checksums as text, so that a NaN equals itself."""
    return tuple(repr(float(each)) for each in checksums if each is not None)


def _has_part_of_each_sequence(step: StepRecord) -> bool:
    """Whether the model gets only a slice of each loaded sequence, as with context parallelism."""
    if not (step.calls and step.fetches):
        return False
    given, fetched = step.calls[0].shape, step.fetches[0].shape or ()
    is_same_batch = len(given) == len(fetched) > 1 and given[0] == fetched[0]
    return is_same_batch and 2 * given[1] <= fetched[1] + 1


def _digest_of_inputs(steps: Sequence[StepRecord]) -> str | None:
    """None unless every step had inputs of the same shapes."""
    by_step = {
        repr([call.shapes for call in step.calls] or [fetch.shape for fetch in step.fetches])
        for step in steps
    }
    if len(by_step) > 1 or "None" in (shapes := by_step.pop()) or shapes == "[]":
        return None
    return hashlib.sha256(shapes.encode()).hexdigest()[:16]
