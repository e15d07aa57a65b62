"""What happens to gradients between backward and the optimizer, however they are spread."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from expbench.parallel.model import ParallelModel
from expbench.parallel.parameters import by_mesh, whole


def sum_partial_gradients(parameters: Sequence[nn.Parameter]) -> None:
    """Once, here; left partial, each op of the clipping and the optimizer would do it again."""
    for parameter in parameters:
        gradient = parameter.grad
        if isinstance(parameter, DTensor) and isinstance(gradient, DTensor):  # noqa: SIM102
            if gradient.placements != parameter.placements:
                parameter.grad = gradient.redistribute(placements=parameter.placements)


def clip_gradients(model: ParallelModel, parameters: Sequence[nn.Parameter], limit: float) -> None:
    if isinstance(model.module, FullyShardedDataParallel):
        model.module.clip_grad_norm_(limit)
        return
    copies = model.pipeline.ties.copies() if model.pipeline else set()
    groups = by_mesh(p for p in parameters if p.grad is not None and p not in copies)
    norms = [whole(nn.utils.get_total_norm([p.grad for p in group])) for group in groups]  # type: ignore[misc]
    squares = torch.zeros((), device=parameters[0].device)
    for norm in norms:
        squares += norm.float().square()
    if model.pipeline:
        dist.all_reduce(squares, group=model.pipeline.group)
    for group in by_mesh(parameters):
        nn.utils.clip_grads_with_norm_(group, limit, squares.sqrt())
