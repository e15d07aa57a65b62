"""From a plain workload to the model that the step calls."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from torch import nn

from expbench.config.schema import Job
from expbench.models.workload import Workload
from expbench.parallel.ddp import apply_ddp
from expbench.parallel.fsdp import apply_fsdp
from expbench.parallel.materialize import materialize
from expbench.parallel.mesh import Mesh


@dataclass(frozen=True)
class ParallelModel:
    module: nn.Module
    # Around every microbatch but the last. FSDP reduces after each all the same: putting that off
    # would keep whole gradients on every rank.
    accumulating: Callable[[], AbstractContextManager[object]] = nullcontext


def parallelize(workload: Workload, blocks: list[nn.Module], job: Job, mesh: Mesh) -> ParallelModel:
    model, options = workload.module, job.parallelism
    if options.data == "fsdp":
        apply_fsdp(model, blocks, job, mesh)
    materialize(model, workload.init_weights, mesh.device, job.train.seed)
    if options.data == "ddp":
        wrapped = apply_ddp(model, options, mesh)
        return ParallelModel(wrapped, wrapped.no_sync)
    return ParallelModel(model)
