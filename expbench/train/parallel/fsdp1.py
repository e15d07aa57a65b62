"""The legacy FullyShardedDataParallel."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.tensor import DTensor

from expbench.models.lora import adapter_layers
from expbench.train.parallel.base import DataParallel
from expbench.train.parallel.dtypes import mixed_dtypes
from expbench.train.parallel.fsdp import shard_as_dtensors
from expbench.train.parallel.model import ParallelModel
from expbench.train.parallel.parameters import replace_parameters


class Fsdp1(DataParallel):
    def shard(self, root: nn.Module, blocks: Sequence[nn.Module]) -> None:
        shard_as_dtensors(root, self.mesh.shard)

    def wrap(self, model: nn.Module, blocks: Sequence[nn.Module]) -> ParallelModel:
        strategy = "FULL_SHARD" if self.plan.reshards_blocks else "SHARD_GRAD_OP"
        dtypes = mixed_dtypes(self.job.parallelism)
        adapters = adapter_layers(model) if self.job.model.lora.rank else []
        root = wrap_in_fsdp1(
            model,
            [*adapters, *self.plan.sharded(blocks)],
            process_group=self.mesh.shard.get_group(),
            sharding_strategy=ShardingStrategy[strategy],
            mixed_precision=MixedPrecision(*dtypes, cast_forward_inputs=True),
            device_id=self.mesh.device,
        )
        summon = FullyShardedDataParallel.summon_full_params
        return ParallelModel(
            root,
            [root],
            gathered=partial(summon, root, writeback=False, with_grads=True),
            clip_gradients=root.clip_grad_norm_,
        )

    def gathering_modules(self, model: nn.Module) -> list[nn.Module]:
        return list(FullyShardedDataParallel.fsdp_modules(model))


def wrap_in_fsdp1(
    model: nn.Module, blocks: Iterable[nn.Module], **options: Any
) -> FullyShardedDataParallel:
    """Converts weights from DTensors one unit at a time, so that no rank holds them all."""

    def wrap(unit: nn.Module) -> FullyShardedDataParallel:
        replace_parameters(unit, lambda p: p.full_tensor() if isinstance(p, DTensor) else None)
        return FullyShardedDataParallel(unit, use_orig_params=True, **options)

    names = {module: name for name, module in model.named_modules()}
    for block in blocks:
        model.set_submodule(names[block], wrap(block))
    return wrap(model)
