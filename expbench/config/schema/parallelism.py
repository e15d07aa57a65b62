"""The keys of the `parallelism` group."""

from dataclasses import dataclass, field
from typing import Annotated

from expbench.config.dims import MODEL_AXES
from expbench.config.limits import (
    SELECTIVE,
    Count,
    CountOrAuto,
    EveryNth,
    OneOf,
    OptionalCount,
    OptionalPositive,
)
from expbench.config.strategies import STRATEGIES, Strategy

ONE_STAGE_SCHEDULES = ("gpipe", "1f1b")
SCHEDULES = (*ONE_STAGE_SCHEDULES, "interleaved_1f1b", "looped_bfs", "zero_bubble", "zero_bubble_v")

OptionalDtype = Annotated[str | None, OneOf("fp32", "bf16", "fp16")]


@dataclass(frozen=True)
class Parallelism:
    """A mesh of pp x data x cp x tp ranks. The data axis takes the ranks that the others leave."""

    name: str = "ddp"
    """The name shown in results."""
    data: Annotated[str, OneOf(*STRATEGIES)] = "ddp"
    """The data-parallel strategy."""
    replicate: Count = 1
    """The number of HSDP replica groups. Each group holds a sharded copy of the whole model."""
    tp: CountOrAuto = 1
    """The tensor-parallel degree. `auto` uses all remaining ranks."""
    pp: CountOrAuto = 1
    """The pipeline-parallel degree. `auto` uses all remaining ranks."""
    cp: CountOrAuto = 1
    """The context-parallel degree. `auto` uses all remaining ranks."""
    ep: CountOrAuto = 1
    """The expert-parallel degree: how many ranks a layer's experts are divided among. `auto` uses
    all ranks that hold the layer."""
    checkpointing: Annotated[int | str | bool, EveryNth()] = 0
    """Activation checkpointing. In backward, `all` recomputes every block, a number n every nth
    block, and `selective` everything except matmuls and attention. `selective_half` also recomputes
    every second matmul, as torchtitan does. 0 is `off`."""

    bucket_cap_mb: OptionalPositive = 25.0
    """DDP's bucket size, in MiB. `null` is torch's default: 25, after a first bucket of 1. It is
    also SimpleFSDP's bucket size under inductor."""
    bucket_views: bool = True
    """DDP's `gradient_as_bucket_view`: gradients are views into the buckets, which saves a copy."""
    static_graph: bool = False
    """Tell DDP that every step runs the same graph."""
    find_unused_parameters: bool = False
    """Needed by DDP if the model leaves some parameters without a gradient."""
    comm_hook: Annotated[str, OneOf("none", "fp16", "bf16", "powersgd")] = "none"
    """How DDP compresses gradients. torch's PowerSGD cannot take a zero-dimensional parameter."""
    powersgd_rank: Count = 4
    """The matrix rank to which `powersgd` compresses each gradient."""
    comms: bool = True
    """If false, DDP's step runs without its collectives, which shows what they cost."""

    wrap: Annotated[str, OneOf("blocks", "root")] = "blocks"
    """What FSDP all-gathers at a time: one block, or with `root` the whole model."""
    reshard_after_forward: bool = True
    """FSDP frees a block's gathered parameters after forward, and gathers them again for
    backward."""
    param_dtype: OptionalDtype = None
    """The dtype in which FSDP gathers parameters and computes. Its shards stay in fp32."""
    reduce_dtype: OptionalDtype = None
    """The dtype in which FSDP reduces gradients. If unset, the dtype in which it computes."""
    offload: bool = False
    """FSDP2 keeps parameters, gradients and optimizer state in CPU memory."""
    float8_all_gather: bool = False
    """FSDP2 all-gathers the weights of float8 layers in float8."""

    sequence_parallel: bool = False
    """Between a block's tensor-parallel layers, each `tp` rank keeps a slice of the sequence."""
    loss_parallel: bool = False
    """Under tensor parallelism, the logits stay sharded along the vocabulary dimension."""
    async_tp: bool = False
    """Inductor overlaps tensor parallelism's collectives with their matmuls."""

    schedule: Annotated[str, OneOf(*SCHEDULES)] = "1f1b"
    """The pipeline schedule."""
    stages_per_rank: OptionalCount = None
    """Pipeline stages on each rank. If unset, 1 for `gpipe` and `1f1b`, and 2 for the others."""
    split: Annotated[str, OneOf("time", "memory", "layers")] = "time"
    """What to balance across pipeline stages: measured time, parameter memory, or the number of
    layers."""
    split_points: list[str] = field(default_factory=list)
    """Split the pipeline by hand instead. Name the module that starts each stage after the first,
    as in `[layers.2]`."""

    @property
    def strategy(self) -> Strategy:
        return STRATEGIES[self.data]

    @property
    def axis_sizes(self) -> dict[str, int | str]:
        """The requested size of every mesh axis except `data`. A size may be `auto`."""
        sizes = {axis: getattr(self, axis) for axis in MODEL_AXES}
        if "parallelism.replicate" in self.strategy.keys:
            sizes["replicate"] = self.replicate
        return sizes

    @property
    def checkpoints_selectively(self) -> int:
        """Blocks are checkpointed but for the output of every nth matmul. 0 if they are not."""
        return SELECTIVE.get(str(self.checkpointing), 0)

    @property
    def skips_collectives(self) -> bool:
        return "parallelism.comms" in self.strategy.keys and not self.comms

    @property
    def offloads(self) -> bool:
        return "parallelism.offload" in self.strategy.keys and self.offload

    @property
    def uses_ddp(self) -> bool:
        return self.strategy.uses_ddp

    @property
    def shards_parameters(self) -> bool:
        return self.strategy.shards_parameters

    @property
    def gathers_in_hooks(self) -> bool:
        return self.strategy.gathers_in_hooks

    @property
    def splits_backward(self) -> bool:
        """Whether the schedule computes the inputs' gradients apart from the weights'."""
        return self.schedule.startswith("zero_bubble")
