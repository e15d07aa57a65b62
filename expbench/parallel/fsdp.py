"""FSDP2."""

from collections.abc import Sequence

from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from expbench.config.schema import Parallelism
from expbench.parallel.dtypes import DTYPES
from expbench.parallel.mesh import Mesh


def apply_fsdp(
    model: nn.Module, blocks: Sequence[nn.Module], options: Parallelism, mesh: Mesh
) -> None:
    policy = MixedPrecisionPolicy(
        param_dtype=DTYPES.get(options.param_dtype or ""),
        reduce_dtype=DTYPES.get(options.reduce_dtype or ""),
    )
    for block in reversed(blocks):  # a block inside another must come first
        fully_shard(
            block,
            mesh=mesh.data,
            mp_policy=policy,
            reshard_after_forward=options.reshard_after_forward,
        )
    # The root stays gathered after forward, since backward needs it at once.
    fully_shard(model, mesh=mesh.data, mp_policy=policy)
