"""FSDP2."""

from collections.abc import Sequence

from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from expbench.config.schema import Job
from expbench.parallel.dtypes import DTYPES
from expbench.parallel.mesh import Mesh


def apply_fsdp(model: nn.Module, blocks: Sequence[nn.Module], job: Job, mesh: Mesh) -> None:
    options = job.parallelism
    policy = MixedPrecisionPolicy(
        param_dtype=DTYPES.get(options.param_dtype or ""),
        reduce_dtype=DTYPES.get(options.reduce_dtype or ""),
    )
    for block in reversed(blocks):  # a block inside another must come first
        fully_shard(
            block,
            mesh=mesh.data,
            mp_policy=policy,
            reshard_after_forward=options.reshard_after_forward or job.train.mode == "forward",
        )
    # The root stays gathered after forward, if a backward is about to need it.
    fully_shard(
        model, mesh=mesh.data, mp_policy=policy, reshard_after_forward=job.train.mode == "forward"
    )
