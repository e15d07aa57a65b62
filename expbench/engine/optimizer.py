"""The optimizer that a job asks for."""

import torch
from torch import nn

from expbench.config.schema import Train
from expbench.models.workload import Workload

# Adam's usual 1e-8 is zero in fp16, and so is the square of a gradient under about 2e-4.
_FP16_ADAM_EPS = 1e-4


def build_optimizer(
    workload: Workload, parameters: list[nn.Parameter], train: Train
) -> torch.optim.Optimizer | None:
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
