"""SimpleFSDP (Zhang et al., 2024, arxiv.org/abs/2411.00284).

Reading a module's parameter gathers it, with ordinary differentiable ops. So the collectives are
in the compiled graph, where the compiler can bucket and move them.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from expbench.config.schema import Job
from expbench.parallel.fsdp import mixed_dtypes


def apply_simple_fsdp(model: nn.Module, job: Job) -> None:
    """Takes a model whose parameters are sharded as DTensors."""
    gather_dtype, reduce_dtype = mixed_dtypes(job.parallelism)

    def gather(shard: DTensor) -> Tensor:
        gathered = shard.redistribute(
            placements=[Replicate()], forward_dtype=gather_dtype, backward_dtype=reduce_dtype
        )
        return gathered.to_local(grad_placements=[Partial("avg")])

    def gather_again_for_backward(shard: DTensor) -> Tensor:
        if not torch.compiler.is_compiling():  # eager ops keep their inputs whatever we ask
            return gather(shard)
        return checkpoint(gather, shard, use_reentrant=False, context_fn=_recompute_all)

    read = gather_again_for_backward if job.parallelism.reshard_after_forward else gather
    for module in model.modules():
        if names := tuple(name for name, _ in module.named_parameters(recurse=False)):
            base: Any = type(module)
            module.__class__ = _gathering(base, names, read)


@cache  # one class for like modules, so that they can share a compiled graph
def _gathering(base: type, names: tuple[str, ...], read: Callable[[DTensor], Tensor]) -> Any:
    def gathered(name: str) -> property:
        return property(lambda module: read(module._parameters[name]))

    return type(base.__name__, (base,), {name: gathered(name) for name in names})


def _always(*_: Any, **__: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_RECOMPUTE


_recompute_all = partial(create_selective_checkpoint_contexts, _always)
