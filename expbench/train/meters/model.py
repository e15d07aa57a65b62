"""The model's size, dtype and input shapes."""

from expbench.measure.meters.base import Meter
from expbench.models.nested import shapes_of
from expbench.models.workload import Workload
from expbench.results.facts import ModelFacts
from expbench.results.records import RankRecord
from expbench.train.engine.precision import compute_dtype
from expbench.train.engine.step import TrainStep


class ModelMeter(Meter[TrainStep]):
    def before_parallelism(self, workload: Workload) -> None:
        total = sum(each.numel() for each in workload.module.parameters())
        trained = sum(each.numel() for each in workload.module.parameters() if each.requires_grad)
        self._facts = ModelFacts(
            parameters=total,
            trained_parameters=trained if trained < total else None,
            tokens_per_sample=workload.tokens_per_sample,
            compute_dtype=compute_dtype(self.job, workload.module),
        )

    def before_warm_up(self, step: TrainStep) -> None:
        self._facts.input_shapes = shapes_of(step.batches.peek()[0].inputs)
        self._facts.sample_shapes = list(step.batches.sample_shapes)
        self._facts.loader_workers = step.batches.workers

    def after_timed_steps(self, step: TrainStep, record: RankRecord) -> None:
        record.model = self._facts
