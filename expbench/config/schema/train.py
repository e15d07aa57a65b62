"""The keys that shape a training step: `train`, `data`, `compiler` and `profiler`."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from expbench.config.limits import (
    Count,
    ListOf,
    OneOf,
    OptionalCount,
    OptionalPositive,
    Positive,
    Real,
    Whole,
)

PRECISIONS = ("fp32", "bf16", "fp16", "pure_bf16", "pure_fp16", "float8")


@dataclass(frozen=True)
class Train:
    batch_size: Annotated[int | str | None, Whole(1, word="max")] = None
    """Samples per step on each data-parallel rank. If unset, the model's default. `max` finds
    [the largest that fits](tuning.md#the-largest-batch)."""
    global_batch_size: OptionalCount = None
    """Samples per step over all ranks. For strong scaling, set it instead of `train.batch_size`."""
    seq_len: OptionalCount = None
    """The sequence length, in tokens. If unset, the model's default."""
    microbatches: OptionalCount = None
    """How many microbatches a rank's batch is split into, with gradient accumulation. If unset, 1,
    or in a pipeline up to 4 per pipeline rank."""
    loss_chunks: Annotated[int, Whole(1, 1024)] = 1
    """Compute a language model's head and loss in [this many slices](models.md#a-chunked-loss) of
    the sequence, so that all logits never exist at once."""
    steps: OptionalCount = None
    """The number of timed steps. If unset, as many as fit in `train.duration_s`, between 5 and
    10,000."""
    duration_s: Positive = 3.0
    """The seconds of timed steps in each launch, if `train.steps` is unset."""
    warmup: Annotated[int, Whole(0)] = 5
    """Untimed steps before the timed ones."""
    mode: Annotated[str, OneOf("full", "backward", "forward")] = "full"
    """`forward` or `backward` ends the step after that phase. Autograd stays on."""
    precision: Annotated[str, OneOf(*PRECISIONS)] = "fp32"
    """`bf16` and `fp16` use autocast over fp32 weights, and `fp16` adds a gradient scaler.
    `pure_bf16` and `pure_fp16` cast the weights and inputs. [`float8`](parallelism.md#float8) is
    `bf16` with the linear layers in float8."""
    master_weights: bool = False
    """With `pure_bf16` or `pure_fp16`, keep gradients in fp32 and update an
    [fp32 copy](models.md#master-weights) of the weights, as Megatron-LM does."""
    float8_recipe: Annotated[str, OneOf("tensorwise", "rowwise")] = "tensorwise"
    """One float8 scale for each tensor, or for each row. `rowwise` is more accurate and slower."""
    sync: Annotated[str | None, OneOf("step", "window")] = None
    """When to synchronize an accelerator: after each step, or only around each
    [timed window](measurement.md#time) of steps. If unset, `window`."""
    tf32: bool = False
    """Use TF32 for fp32 matmuls and convolutions on an accelerator."""
    cudnn_tf32: bool | None = None
    """Use TF32 for cuDNN's convolutions and RNNs, whatever matmuls use. If unset, it follows
    `train.tf32`. torch turns it on by default, and you get a warning where that differs."""
    cudnn_benchmark: bool | None = None
    """Sets `torch.backends.cudnn.benchmark`. If unset, it is off unless your model turns it on."""
    attention: Annotated[str, OneOf("auto", "math", "flash", "efficient", "cudnn")] = "auto"
    """The only kernel that `scaled_dot_product_attention` may use. `auto` lets torch choose."""
    channels_last: bool = False
    """Store the weights of 2D convolutions in the `channels_last` memory format."""
    optimizer: Annotated[str, OneOf("adamw", "adam", "sgd", "none")] = "adamw"
    """The optimizer; `sgd` is plain SGD. With fp16 weights, Adam's epsilon is 1e-4, because 1e-8
    would round to zero."""
    fused_optimizer: bool = True
    """Use the fused kernel for Adam and AdamW."""
    manual_gc: bool = True
    """Turn off Python's automatic garbage collection during timed steps, and collect each step's
    objects after that step."""
    lr: Annotated[float, Real(zero=True)] = 1e-4
    """The learning rate."""
    clip_norm: OptionalPositive = None
    """Clip the gradients' total norm to this."""
    allreduce_input: bool = False
    """Add one all-reduce of the batch to each step, before forward."""
    seed: Annotated[int, Whole(0)] = 0
    """The random seed for weights, batches and dropout."""
    log_every: Annotated[int | None, Whole(0)] = None
    """Steps between progress lines, which is also the length of a
    [timed window](measurement.md#time). 0 turns the lines off. If unset, about one second of steps,
    or five seconds for a script."""

    @property
    def weights_dtype(self) -> str | None:
        """`bf16` or `fp16`, if the precision casts the weights."""
        return self.precision.removeprefix("pure_") if self.precision.startswith("pure_") else None

    @property
    def convolutions_use_tf32(self) -> bool:
        return self.tf32 if self.cudnn_tf32 is None else self.cudnn_tf32


@dataclass(frozen=True)
class Data:
    """The DataLoader of a Workload's dataset. The defaults are torch's."""

    workers: Annotated[int, Whole(0, 1024)] = 0
    """DataLoader workers on each rank, for a `Workload.dataset`."""
    prefetch: Annotated[int, Whole(1, 1024)] = 2
    """Microbatches that each worker loads ahead."""
    pin_memory: bool = False
    """Load into pinned memory, for a faster copy to an accelerator."""
    synthetic: bool = False
    """Repeat the dataset's first batch, which shows what loading costs."""


@dataclass(frozen=True)
class Compiler:
    name: str = "eager"
    """The name shown in results."""
    backend: str | None = None
    """Any backend registered with `torch.compile`, or your own as `file.py:function`. If unset,
    nothing is compiled."""
    mode: Annotated[
        str, OneOf("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
    ] = "default"
    """The `mode` of `torch.compile`, for inductor."""
    scope: Annotated[str, OneOf("model", "blocks")] = "model"
    """Compile the whole model, or each repeated block on its own, which compiles faster."""
    dynamic: bool | None = None
    """Compile for dynamic shapes. If unset, shapes become dynamic once they change."""
    fullgraph: bool = False
    """Treat a graph break as an error."""
    optimize_ddp: bool = True
    """Split the graph at DDP's buckets, so that all-reduces overlap with backward."""
    activation_memory_budget: Annotated[float, Real(zero=True, high=1)] = 1.0
    """The fraction of its usual activations that a compiled graph may keep for backward. It
    recomputes the rest."""

    @property
    def uses_cuda_graphs(self) -> bool:
        if self.backend == "inductor":
            return self.mode in ("reduce-overhead", "max-autotune")
        return self.backend == "cudagraphs"


@dataclass(frozen=True)
class Profiler:
    name: str = "trace"
    """The name shown in results."""
    trace: bool = True
    """Record a chrome trace on each profiled rank, and diagnose it."""
    shapes: bool = False
    """Record operators' input shapes in the trace."""
    stacks: bool = False
    """Record Python stacks in the trace."""
    memory: bool = False
    """Record allocations, and a step's memory over time by category."""
    nsys: bool = False
    """Emit NVTX ranges for Nsight Systems."""
    graph: bool = False
    """Draw the autograd graph."""
    wait: Annotated[int, Whole(0, 10_000)] = 0
    """Steps to skip before profiling."""
    warmup: Annotated[int, Whole(0, 10_000)] = 1
    """Steps to profile and discard."""
    steps: Annotated[int, Whole(1, 10_000)] = 3
    """Steps to record."""
    ranks: Annotated[Any, ListOf(Whole(0))] = field(default_factory=list)
    """The ranks to profile. If empty, the first `profiler.max_ranks`."""
    max_ranks: Count = 16
    """How many ranks to profile, if `profiler.ranks` is empty."""
