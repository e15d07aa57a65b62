"""The optimizer that a job asks for."""

from typing import Any

import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer

from expbench.config.schema import Job, Train
from expbench.models.workload import Workload
from expbench.parallel.mesh import Mesh
from expbench.parallel.parameters import by_mesh

# Adam's usual 1e-8 is zero in fp16, and so is the square of a gradient under about 2e-4.
_FP16_ADAM_EPS = 1e-4


def build_optimizer(
    workload: Workload, parameters: list[nn.Parameter], train: Train
) -> Optimizer | None:
    if train.mode != "full" or train.optimizer == "none":
        return None
    if workload.optimizer:
        return workload.optimizer(parameters)
    if train.optimizer == "sgd":
        return torch.optim.SGD(parameters, lr=train.lr)

    adam = torch.optim.AdamW if train.optimizer == "adamw" else torch.optim.Adam
    has_fp16 = any(parameter.dtype == torch.float16 for parameter in parameters)
    can_fuse = all(parameter.is_floating_point() for parameter in parameters)
    return adam(
        parameters,
        lr=train.lr,
        eps=_FP16_ADAM_EPS if has_fp16 else 1e-8,
        fused=True if train.fused_optimizer and can_fuse else None,
    )


def build_parallel_optimizer(
    workload: Workload, parameters: list[nn.Parameter], job: Job, mesh: Mesh
) -> Optimizer | None:
    optimizer = build_optimizer(workload, parameters, job.train)
    if optimizer is None:
        return None
    if job.parallelism.data == "zero1":
        return _with_sharded_state(optimizer, mesh)
    # One fused or foreach kernel cannot take both plain tensors and DTensors.
    optimizer.param_groups = [
        group | {"params": alike}
        for group in optimizer.param_groups
        for alike in by_mesh(group["params"])
    ]
    return optimizer


def optimizer_state(optimizer: Optimizer | None) -> list[Any]:
    local = optimizer.optim if isinstance(optimizer, ZeroRedundancyOptimizer) else optimizer
    return list(local.state.values()) if local else []


def _with_sharded_state(optimizer: Optimizer, mesh: Mesh) -> Optimizer:
    """ZeRO builds an optimizer over this rank's share: narrow ours, which has no state yet."""

    def narrowed(groups: list[dict[str, Any]]) -> Optimizer:
        optimizer.param_groups = groups
        return optimizer

    factory: Any = narrowed
    return ZeroRedundancyOptimizer(optimizer.param_groups, factory, mesh.data.get_group())
