"""What a job does to its model's blocks and root: sharding, checkpointing and compilation.

The run, the prediction and the exported script all read these decisions. This needs no torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from expbench.config.effects import by_key
from expbench.config.keys import flatten, updated
from expbench.config.schema import Job
from expbench.config.strategies import unused_strategy_keys

Unit = TypeVar("Unit")  # a module, its name, or the expression for it in a script


@dataclass(frozen=True)
class Plan:
    splits_sequence: bool  # tp's ranks each keep a slice of the sequence between its layers
    splits_loss: bool  # and of the vocabulary, in the loss

    checkpoints_every: int  # every nth block, or none if it is 0
    checkpoints_selectively: int  # saving the output of every nth matmul, or not if it is 0

    compiles_blocks: bool
    compiles_root: bool
    compiles_inside_checkpoints: bool

    shards_blocks: bool  # each block is an FSDP unit, and the root is one for what is left
    reshards_blocks: bool  # gathered weights are freed after forward, and gathered for backward
    reshards_experts: bool
    reshards_root: bool
    prefetches_blocks: bool  # explicitly, in place of FSDP's own prefetch
    gathers_in_float8: bool

    def checkpointed(self, blocks: Sequence[Unit]) -> Sequence[Unit]:
        return blocks[:: self.checkpoints_every] if self.checkpoints_every else []

    def compiled(self, root: Unit, blocks: Sequence[Unit], parts: Sequence[Unit]) -> list[Unit]:
        """`parts` are the children that a Workload.step may call without the root."""
        units = list(blocks) if self.compiles_blocks else []
        if self.compiles_root:
            units += [root, *parts]
        return list(dict.fromkeys(units))

    def sharded(self, blocks: Sequence[Unit]) -> list[Unit]:
        """The units to shard before the root, reversed so that nested blocks come first."""
        return list(reversed(blocks)) if self.shards_blocks else []


def plan_of(job: Job) -> Plan:
    options, dims = job.parallelism, job.dims
    is_compiled, is_fsdp2 = job.compiler.backend is not None, options.data == "fsdp"
    # Inductor would fuse a chunked loss's slices, and so hold several of them at once.
    compiles_root = is_compiled and job.compiler.scope == "model" and job.train.loss_chunks == 1
    shards_blocks = options.gathers_in_hooks and options.wrap == "blocks"

    # Only backward frees a unit that stayed gathered, so without it every unit must reshard.
    is_forward_only = job.train.mode == "forward"
    if is_fsdp2 and is_forward_only:
        reshards_blocks = True
    elif dims.pp > 1:  # a stage would otherwise gather each block again for every microbatch
        reshards_blocks = False
    else:
        is_ignored = "parallelism.reshard_after_forward" in by_key(unused_strategy_keys(job))
        reshards_blocks = options.reshard_after_forward or is_ignored

    return Plan(
        splits_sequence=dims.tp > 1 and options.sequence_parallel,
        splits_loss=dims.tp > 1 and options.loss_parallel,
        checkpoints_every=1 if options.checkpoints_selectively else int(options.checkpointing),
        checkpoints_selectively=options.checkpoints_selectively,
        # After the graph breaks at FSDP's hooks, dynamo does not enter torch.nn's own layers.
        compiles_blocks=is_compiled and (not compiles_root or options.gathers_in_hooks),
        compiles_root=compiles_root,
        # A graph break inside a compiled checkpoint, as at the experts' FSDP hooks, would leave the
        # whole block to eager mode.
        compiles_inside_checkpoints=options.gathers_in_hooks and dims.ep > 1,
        shards_blocks=shards_blocks,
        reshards_blocks=reshards_blocks,
        reshards_experts=reshards_blocks and (shards_blocks or is_forward_only),
        reshards_root=is_forward_only,  # or backward would gather its weights again at once
        # FSDP's own prefetch needs the host to run ahead, and under ep it waits for token counts.
        prefetches_blocks=is_fsdp2 and shards_blocks and dims.ep > 1,
        gathers_in_float8=(
            is_fsdp2 and job.train.precision == "float8" and options.float8_all_gather
        ),
    )


def with_unused_keys_reset(job: Job) -> Job:
    """The job with the keys that its data-parallel strategy ignores at their defaults."""
    defaults = flatten(Job())
    return updated(job, {key: defaults[key] for key in by_key(unused_strategy_keys(job))})
