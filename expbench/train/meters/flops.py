"""Counting a step's FLOPs, on a meta-device copy of the unsharded model."""

from collections.abc import Sequence
from functools import partial

from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from expbench.compat.dispatch import (
    is_recomputing,
)
from expbench.measure.meters.flops import Count, counting, counting_steps, record_flops
from expbench.models.batches import Batch
from expbench.models.blocks import block_names
from expbench.models.workload import Workload
from expbench.results.records import RankRecord
from expbench.train.engine.step import TrainStep
from expbench.train.meters.meta_model import COPY_FIX, Forward, MetaModelMeter, values_of
from expbench.train.meters.stepping import SteppingMeter
from expbench.train.parallel.checkpointing import apply_checkpointing
from expbench.train.plan import plan_of

_OWN_STEPS_ON_A_DATASET = 8  # its batches may differ in shape


class FlopsMeter(MetaModelMeter):
    profiles = "FLOPs"

    def before_parallelism(self, workload: Workload) -> None:
        super().before_parallelism(workload)
        self._checkpointed = plan_of(self.job).checkpointed(block_names(workload))

    def profile(self, step: TrainStep, record: RankRecord) -> None:
        job, facts = self.job, record.model
        if job.model.flops_per_sample:
            facts.flops_per_step = round(job.model.flops_per_sample * job.batch_size)
            return
        if step.workload.step:
            return
        fix = f"{COPY_FIX} Or set model.flops_per_sample."
        with self.warn_on_error(record, "FLOPs and MFU are unknown", fix):
            count = partial(
                count_flops,
                self._checkpointed,
                job.train.mode != "forward",
                selective=plan_of(job).checkpoints_selectively,
            )

            def counted(examples: Sequence[tuple[Batch, float]]) -> list[tuple[Count, float]]:
                examine = partial(self.meta_model.examine, count, step, self.device)
                return [(examine(batch), weight) for batch, weight in examples]

            counts = counted(step.batches.examples())
            # Batches of one shape may still differ in their documents or their padding.
            if job.dims.cp == 1 and any(each.uses_masks for each, _ in counts):
                others = step.batches.more_examples()
                counts = counted(others) if len(others) > len(counts) else counts
            record_flops(counts, job, record)


class OwnStepFlopsMeter(SteppingMeter):
    """Counts real steps on every rank: a Workload.step may hold the real model in a closure."""

    def before_parallelism(self, workload: Workload) -> None:
        self.profiles = "FLOPs" if workload.step else None

    def profile(self, step: TrainStep, record: RankRecord) -> None:
        if not step.workload.step or self.job.model.flops_per_sample:
            return
        count, updating = Count(), list[object]()
        # Without checkpointing, a forward inside backward is real work, such as a gradient penalty.
        recomputes = bool(self.job.parallelism.checkpointing)
        steps = 1 if step.batches.workers is None else _OWN_STEPS_ON_A_DATASET
        missing = "FLOPs and MFU are unknown"
        with (
            self.warn_on_step_error(record, missing, "Set model.flops_per_sample."),
            register_optimizer_step_pre_hook(lambda *_: updating.append(None)),
            register_optimizer_step_post_hook(lambda *_: updating.clear()),
        ):
            models = [step.workload.module]
            with counting_steps(count, models, self.device, lambda: bool(updating), recomputes):
                for _ in range(steps):
                    step()
            record_flops([(count, 1 / steps)], self.job, record)


def count_flops(
    checkpointed: Sequence[str],
    with_backward: bool,
    model: nn.Module,
    forward: Forward,
    selective: int = 0,
) -> Count:
    count = Count()
    apply_checkpointing(model, checkpointed, selective)
    with (
        sdpa_kernel(SDPBackend.MATH),
        counting(count, [model], is_recomputing, values_of=values_of),
    ):
        loss = forward()
        if with_backward:
            loss.backward()
    return count
