"""The optimizers that a job or its workload asks for."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from expbench.config.schema import Job, Train
from expbench.models.workload import Workload, WorkloadError
from expbench.train.parallel.buckets import GroupOf
from expbench.train.parallel.master_weights import MasterWeights

# Adam's usual 1e-8 is zero in fp16, and so is the square of a gradient under about 2e-4.
FP16_ADAM_EPS = 1e-4


def build_optimizers(
    workload: Workload, parameters: list[nn.Parameter], job: Job, shards: GroupOf | None = None
) -> list[Optimizer]:
    """`shards` gives the ranks that share out a parameter's master copy."""
    train = job.train
    if train.mode != "full" or train.optimizer == "none":
        return []
    if workload.optimizers:
        return _checked(workload.optimizers(workload.module))
    if workload.optimizer:
        return _checked(workload.optimizer(parameters))
    if job.has_master_copy:
        return [MasterWeights(parameters, partial(_named_optimizer, train=train), shards)]
    if train.optimizer == "sgd":
        return [_named_optimizer(parameters, train)]

    tables = set(sparse_parameters(workload.module).values())
    dense = [parameter for parameter in parameters if parameter not in tables]
    sparse = [parameter for parameter in parameters if parameter in tables]
    optimizers = [_named_optimizer(dense, train)] if dense else []
    return [*optimizers, torch.optim.SparseAdam(sparse, lr=train.lr)] if sparse else optimizers


def sparse_parameters(model: nn.Module) -> dict[str, Any]:
    """The weights whose gradients are sparse, by the name of their module."""
    return {
        name: module.weight
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag)
        and module.sparse
        and module.weight.requires_grad
    }


def rebind(
    optimizer: Optimizer, names: Mapping[int, str], own: Sequence[tuple[str, nn.Parameter]]
) -> None:
    """Points an optimizer at this rank's `own` parameters.

    A factory's optimizer may hold those from before sharding, which would never get a gradient, or
    those of other pipeline stages. `names` has the names of all of them, by id.
    """
    by_name: dict[str, list[nn.Parameter]] = {}
    for name, parameter in own:
        by_name.setdefault(name, []).append(parameter)
    held = {parameter for _, parameter in own}
    for group in optimizer.param_groups:
        found = (
            [old] if old in held or id(old) not in names else by_name.get(names[id(old)], [])
            for old in group["params"]
        )
        group["params"] = list(dict.fromkeys(new for copies in found for new in copies))
        group.pop("param_names", None)


def _named_optimizer(parameters: list[nn.Parameter], train: Train) -> Optimizer:
    if train.optimizer == "sgd":
        return torch.optim.SGD(parameters, lr=train.lr)
    adam = torch.optim.AdamW if train.optimizer == "adamw" else torch.optim.Adam
    has_fp16 = any(parameter.dtype == torch.float16 for parameter in parameters)
    can_fuse = all(parameter.is_floating_point() for parameter in parameters)
    return adam(
        parameters,
        lr=train.lr,
        eps=FP16_ADAM_EPS if has_fp16 else 1e-8,
        fused=True if train.fused_optimizer and can_fuse else None,
    )


def _checked(made: Any) -> list[Optimizer]:
    optimizers = list(made) if isinstance(made, Iterable) else [made]
    if not optimizers or not all(hasattr(each, "param_groups") for each in optimizers):
        kinds = ", ".join(type(each).__name__ for each in optimizers) or "nothing"
        raise WorkloadError(f"The workload's optimizers are {kinds}: return torch optimizers.")
    return optimizers
