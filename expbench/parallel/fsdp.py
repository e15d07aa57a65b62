"""FSDP2 and HSDP, and what the other kinds of sharding share with them."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from expbench.config.schema import Job, Parallelism
from expbench.parallel.dtypes import DTYPES
from expbench.parallel.mesh import Mesh
from expbench.parallel.parameters import replace_parameters


def apply_fsdp(model: nn.Module, blocks: Sequence[nn.Module], job: Job, mesh: Mesh) -> None:
    options = job.parallelism
    policy = MixedPrecisionPolicy(*mixed_dtypes(options))
    no_backward = job.train.mode == "forward"  # which is what frees a unit that stayed gathered
    # A pipeline would otherwise gather each block again for every microbatch.
    reshard = no_backward or (options.reshard_after_forward and mesh.pipeline is None)
    for block in units(blocks, options):
        fully_shard(block, mesh=mesh.data, mp_policy=policy, reshard_after_forward=reshard)
    fully_shard(model, mesh=mesh.data, mp_policy=policy, reshard_after_forward=no_backward)


def units(blocks: Sequence[nn.Module], options: Parallelism) -> list[nn.Module]:
    """What is wrapped before the root. A block inside another must come first."""
    return list(reversed(blocks)) if options.wrap == "blocks" else []


def mixed_dtypes(options: Parallelism) -> tuple[torch.dtype | None, torch.dtype | None]:
    """The types to gather parameters in and to reduce gradients in; None is their own."""
    gather = DTYPES.get(options.param_dtype or "")
    return gather, DTYPES.get(options.reduce_dtype or "", gather)


def give_scalars_a_dimension(model: nn.Module) -> None:
    """Sharding cuts dim 0, which a scalar such as CLIP's temperature lacks."""
    replace_parameters(model, lambda tensor: None if tensor.ndim else tensor.reshape(1))


def shard_as_dtensors(model: nn.Module, mesh: Mesh) -> None:
    replace_parameters(
        model, lambda tensor: distribute_tensor(tensor, mesh.data, [Shard(0)], src_data_rank=None)
    )
