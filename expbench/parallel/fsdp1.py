"""The legacy FullyShardedDataParallel."""

from collections.abc import Sequence
from functools import partial

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.tensor import DTensor

from expbench.config.schema import Parallelism
from expbench.parallel.fsdp import mixed_dtypes, units
from expbench.parallel.mesh import Mesh
from expbench.parallel.model import ParallelModel
from expbench.parallel.parameters import replace_parameters


def apply_fsdp1(
    model: nn.Module, blocks: Sequence[nn.Module], options: Parallelism, mesh: Mesh
) -> ParallelModel:
    """Hands over a model sharded as DTensors a unit at a time, so that it is never whole."""
    strategy = "FULL_SHARD" if options.reshard_after_forward else "SHARD_GRAD_OP"

    def wrap(unit: nn.Module) -> FullyShardedDataParallel:
        replace_parameters(unit, lambda p: p.full_tensor() if isinstance(p, DTensor) else None)
        return FullyShardedDataParallel(
            unit,
            process_group=mesh.data.get_group(),
            sharding_strategy=ShardingStrategy[strategy],
            mixed_precision=MixedPrecision(*mixed_dtypes(options), cast_forward_inputs=True),
            device_id=mesh.device,
            use_orig_params=True,
        )

    names = {module: name for name, module in model.named_modules()}
    for block in units(blocks, options):
        model.set_submodule(names[block], wrap(block))
    root = wrap(model)
    summon = FullyShardedDataParallel.summon_full_params
    return ParallelModel(
        root, [root], gathered=partial(summon, root, writeback=False, with_grads=True)
    )
