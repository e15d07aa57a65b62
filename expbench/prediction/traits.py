"""What a job's model allows to be changed, found by building it."""

import time

import torch
from torch import nn
from torch.utils.data import IterableDataset

from expbench.config.keys import updated
from expbench.config.schema import Job
from expbench.models.batches import Batch
from expbench.models.blocks import block_names
from expbench.models.experts import expert_count
from expbench.models.finding_experts import expert_modules
from expbench.models.workload import call
from expbench.prediction.recording.build import build_without_weights
from expbench.results.prediction import Traits
from expbench.train.engine.build import build_workload
from expbench.train.parallel.materialize import materialize
from expbench.train.verification.coupling import loss_couples_samples

_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_MAX_RUN_ON_CPU = 50_000_000  # parameters
_COUPLING_S = 1.0


def traits_of(job: Job) -> Traits:
    workload = build_without_weights(updated(job, {"device": "cpu", "model.pretrained": False}))
    module, dataset = workload.module, workload.dataset
    has_batch_norm = any(isinstance(x, _BATCH_NORMS) and x.training for x in module.modules())
    return Traits(
        blocks=len(block_names(workload)),
        experts=min(map(expert_count, expert_modules(module).values()), default=0),
        gradient_bytes=sum(each.nbytes for each in module.parameters() if each.requires_grad),
        reads_tokens=workload.tokens_per_sample is not None,
        mixes_samples=has_batch_norm or workload.compares_samples,
        has_indexed_dataset=dataset is not None and not isinstance(dataset, IterableDataset),
        has_own_step=workload.step is not None,
    )


def couples_samples(job: Job) -> bool | None:
    """Runs the model on this CPU, unless it is too large for that."""
    on_cpu = {"device": "cpu", "model.pretrained": False, "train.precision": "fp32"}
    job = updated(job, on_cpu)
    weightless = build_without_weights(job)
    if weightless.step or sum(map(torch.numel, weightless.module.parameters())) > _MAX_RUN_ON_CPU:
        return None
    workload = build_workload(job)
    materialize(workload, torch.device("cpu"), job.train.seed)

    def loss_of(batch: Batch) -> float:
        return workload.loss_of(call(workload.module, batch.inputs), batch.targets).item()

    size, started = 4, time.monotonic()
    while True:  # larger sizes tell more, for as long as they are quick
        found = loss_couples_samples(workload, job, min(size, job.microbatch_size), loss_of)
        if found or size >= job.microbatch_size or time.monotonic() - started > _COUPLING_S:
            return found
        size *= 4
