"""A workload with the adapters and the chunked loss that its job asks for."""

from expbench.config.schema import Job
from expbench.models.chunked_loss import with_chunked_loss
from expbench.models.lora import with_lora
from expbench.models.workload import Workload


def with_fine_tuning(workload: Workload, job: Job) -> Workload:
    if job.model.lora.rank:
        workload = with_lora(workload, job)
    if job.train.loss_chunks > 1:
        workload = with_chunked_loss(workload, job)
    return workload
