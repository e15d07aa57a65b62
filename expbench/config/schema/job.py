"""A job's top-level keys, and what follows from all of its keys together."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any

from expbench.config.dims import ParallelDims
from expbench.config.limits import CountOrAuto, OneOf, OptionalLine, OptionalPositive, Real, Whole
from expbench.config.schema.cluster import Cluster
from expbench.config.schema.features import Collectives, Predict, Script, Tune, Wandb, Watch
from expbench.config.schema.model import Model
from expbench.config.schema.parallelism import Parallelism
from expbench.config.schema.train import Compiler, Data, Profiler, Train

GROUPS = ("model", "parallelism", "compiler", "profiler", "cluster", "hardware")
MAX_LAUNCHES = 1000


@dataclass(frozen=True)
class Job:
    model: Model = field(default_factory=Model)
    """What to train: a [built-in model](models.md) or [your own](your-own-model.md)."""
    parallelism: Parallelism = field(default_factory=Parallelism)
    """How the model and the batch are [divided among the ranks](parallelism.md)."""
    compiler: Compiler = field(default_factory=Compiler)
    """How `torch.compile` is applied. It compiles the model's forward and backward, but not the
    optimizer or a loss that is computed outside the model."""
    profiler: Profiler = field(default_factory=Profiler)
    """What is [recorded after the timed steps](profiling.md)."""
    cluster: Cluster = field(default_factory=Cluster)
    """[Where the ranks run](clusters.md)."""
    train: Train = field(default_factory=Train)
    """The batch, the training step, and how the steps are timed."""
    task: Annotated[str, OneOf("train", "collectives", "kernels", "script")] = "train"
    """What to measure. `collectives` measures the network instead of a model. `kernels` times a
    device's kernels, for `expbench calibrate`. `script` is implied by `script.path` or a
    command."""
    data: Data = field(default_factory=Data)
    """How [your dataset](your-own-model.md#your-data) is loaded."""
    script: Script = field(default_factory=Script)
    """[Your own training script](your-own-model.md#a-script), measured in place of a model."""
    collectives: Collectives = field(default_factory=Collectives)
    """What `task=collectives` [measures](profiling.md#the-network)."""
    wandb: Wandb = field(default_factory=Wandb)
    """Sending the results to [Weights & Biases](reports.md#weights--biases)."""
    world_size: CountOrAuto = "auto"
    """The number of ranks. `auto` uses every accelerator. On CPU, `auto` is 2, or 4 for a
    parallelism with two mesh axes and 8 for three. For `parallelism=single` or a script it is 1.
    A command is started once, and its ranks are counted."""
    device: Annotated[str, OneOf("auto", "cpu", "cuda", "xpu")] = "auto"
    """The kind of device; `cuda` includes ROCm. Each rank uses the device whose index is its local
    rank."""
    repeats: Annotated[int | str, Whole(1, MAX_LAUNCHES, word="auto")] = 3
    """How many times each job is launched, each time in fresh processes. `auto` keeps launching
    [until the answer is settled](reports.md#launching-until-it-is-settled)."""
    margin_pct: Annotated[float, Real(zero=True, high=100)] = 5.0
    """A difference in speed of less than this percentage counts as no difference."""
    budget_s: OptionalPositive = None
    """The seconds that `repeats=auto` or [`expbench tune`](tuning.md) may take."""
    stock: bool = False
    """Turn off the
    [defaults that a plain script lacks](measurement.md#defaults-that-a-plain-script-lacks). For a
    script, it defaults to true."""
    revision: OptionalLine = None
    """Run a [git revision](reports.md#revisions) of your project, from a copy."""
    verify: bool = False
    """First [verify](verification.md) the job against a reference run: a single eager fp32
    process. A changed script is [checked](speeding-up.md#the-check) against the untouched one,
    unless you set this to false."""
    verbose: bool = False
    """Print the wrapped model and dynamo's logs during the first launch, and list every job,
    launch and progress line. Otherwise piped output gets a line every 15 seconds or more."""
    env: dict[str, Any] = field(default_factory=dict)
    """Environment variables for the ranks, set before anything is imported, as in
    `+env.NCCL_ALGO=Ring,Tree`."""
    hardware: dict[str, Any] = field(default_factory=dict)  # the keys of config.hardware.Profile
    """The machine that [`expbench predict`](prediction.md) assumes, usually a
    [built-in profile](prediction.md#built-in-hardware). In a real run, it only says how much memory
    to expect."""
    predict: Predict = field(default_factory=Predict)
    """What else `expbench predict` takes into account."""
    tune: Tune = field(default_factory=Tune)
    """Limits on [the search for the fastest set-up](tuning.md)."""
    watch: Watch = field(default_factory=Watch)
    """What [`expbench watch`](watching.md) may spend on traces, and what it takes for a hang."""

    @property
    def is_adaptive(self) -> bool:
        return self.repeats == "auto"

    @property
    def wants_largest_batch(self) -> bool:
        """Resolving a job gives it the smallest batch instead, from which the search starts."""
        return self.train.batch_size == "max"

    @property
    def has_workload(self) -> bool:
        """Whether expbench builds the model and the step, rather than observing a user's."""
        return self.task != "script"

    @property
    def is_probed(self) -> bool:
        """Whether it is a script that is seeded, and whose first steps are compared or surveyed."""
        return not self.has_workload and bool(self.verify or self.script.changes)

    @property
    def margin(self) -> float:
        return self.margin_pct / 100

    # The properties below are valid once config.resolve has filled in `auto` and unset values.

    @property
    def dims(self) -> ParallelDims:
        """The device mesh. Batch sizes, FLOPs and throughput follow from this."""
        sizes = {axis: _resolved(size) for axis, size in self.parallelism.axis_sizes.items()}
        data = _resolved(self.world_size) // math.prod(sizes.values())
        return ParallelDims(**sizes, data=data, ep=_resolved(self.parallelism.ep))

    @property
    def wraps_in_ddp(self) -> bool:
        """torch's DDP needs ranks that hold the whole model, and gradients in its dtype."""
        return self.parallelism.uses_ddp and not (self.dims.splits_weights or self.has_master_copy)

    @property
    def has_master_copy(self) -> bool:
        """Whether the optimizer updates a copy of the weights. FSDP's shards need no copy."""
        return self.train.master_weights and not self.parallelism.shards_parameters

    @property
    def emulates_float8(self) -> bool:
        return self.train.precision == "float8" and self.device == "cpu"

    @property
    def processes(self) -> int:
        """How many rank processes a launch starts. Nodes, cores and files follow from this."""
        return _resolved(self.world_size)

    @property
    def shares_gpus(self) -> bool:
        is_asked_for = bool(self.cluster.share_gpus)
        return is_asked_for and self.cluster.name == "local" and self.device != "cpu"

    @property
    def shares_gpus_over_nccl(self) -> bool:
        return self.shares_gpus and self.cluster.share_gpus == "nccl"

    @property
    def shares_gpus_over_gloo(self) -> bool:
        return self.shares_gpus and not self.shares_gpus_over_nccl

    @property
    def uses_gloo(self) -> bool:
        return self.device == "cpu" or self.shares_gpus_over_gloo

    @property
    def stages(self) -> int:
        return self.dims.pp * (self.parallelism.stages_per_rank or 1)

    @property
    def microbatches(self) -> int:
        return _resolved(self.train.microbatches)

    @property
    def batch_size(self) -> int:
        return _resolved(self.train.batch_size)

    @property
    def microbatch_size(self) -> int:
        return self.batch_size // self.microbatches

    @property
    def global_batch_size(self) -> int:
        return _resolved(self.train.global_batch_size)

    @property
    def seq_len(self) -> int:
        return _resolved(self.train.seq_len)

    @property
    def profiled_ranks(self) -> list[int]:
        return sorted(set(self.profiler.ranks)) or list(
            range(min(self.processes, self.profiler.max_ranks))
        )

    @property
    def threads_per_rank(self) -> int:
        return _resolved(self.cluster.threads_per_rank)


def _resolved(value: int | str | None) -> int:
    assert isinstance(value, int), "the job has not been resolved"
    return value
