"""The data-parallel strategies: what each does, which keys it uses, and what it cannot run.

The table needs no torch, so that a job can be checked on a login node. An implementation is given
the job with its unused keys reset, so a key that is declared unused here cannot take effect.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from expbench.config import warnings
from expbench.config.warnings import JobWarning

if TYPE_CHECKING:
    from expbench.config.schema import Job

TORCHS_BUCKET_MB = 25
POWERSGD_PLAIN_STEPS = 2  # PowerSGD cannot compress until DDP has rebuilt its buckets

# Keys that have no effect, separated by spaces, and the end of a sentence that says why.
Unused = Iterator[tuple[str, str]]
NO_GRADIENTS = "with train.mode=forward, which has no gradients"


@dataclass(frozen=True)
class Strategy:
    implementation: str  # a subclass of train.parallel.base.DataParallel
    keys: tuple[str, ...] = ()  # the strategy-specific keys that it uses
    # Which of `keys` have no effect in a given job, and why.
    unused: Callable[["Job"], Iterable[tuple[str, str]]] = lambda job: ()
    conflicts: Callable[["Job"], Iterable[str]] = lambda job: ()
    warnings: Callable[["Job"], Iterable[JobWarning]] = lambda job: ()

    has_replicas: bool = True
    combines_with_model_axes: bool = False
    uses_ddp: bool = False
    shards_optimizer_only: bool = False
    # Such hooks cannot be compiled, and cause a graph break at every block.
    gathers_in_hooks: bool = False
    gathers_in_graph: bool = False

    @property
    def shards_parameters(self) -> bool:
        return self.gathers_in_hooks or self.gathers_in_graph


def _own_buckets(job: "Job") -> str:
    """What rules out torch's DDP."""
    return "tp, pp or ep" if job.dims.splits_weights else "train.master_weights"


def _ddp_unused(job: "Job") -> Unused:
    options, hooks = job.parallelism, "parallelism.comm_hook parallelism.powersgd_rank"
    if job.train.mode == "forward":
        # Forward still broadcasts buffers, and searches the graph for unused parameters.
        yield f"parallelism.bucket_views parallelism.static_graph {hooks}", NO_GRADIENTS
        if not (job.compiler.backend and job.compiler.optimize_ddp):
            yield "parallelism.bucket_cap_mb", NO_GRADIENTS
    if not job.wraps_in_ddp:
        keys = "parallelism.bucket_views parallelism.static_graph compiler.optimize_ddp"
        beside = _own_buckets(job)
        reason = f"beside {beside}, where expbench fills the buckets in place of torch's DDP"
        yield f"{keys} parallelism.find_unused_parameters", reason
        if job.train.mode == "forward":
            yield "parallelism.bucket_cap_mb", NO_GRADIENTS
        if job.dims.shard == 1 and job.dims.ep in (1, job.dims.tp):
            yield f"parallelism.bucket_cap_mb {hooks}", "without a data-parallel axis"
    if options.skips_collectives:
        yield hooks, "with parallelism.comms=false"
    if options.comm_hook != "powersgd":
        yield "parallelism.powersgd_rank", "without parallelism.comm_hook=powersgd"


def _ddp_conflicts(job: "Job") -> Iterator[str]:
    options, has_backward = job.parallelism, job.train.mode != "forward"
    if not job.wraps_in_ddp:
        if options.comm_hook == "powersgd":
            beside = _own_buckets(job)
            yield f"parallelism.comm_hook=powersgd does not combine with {beside}: use bf16."
        return
    first_compressed = POWERSGD_PLAIN_STEPS + 1
    if has_backward and options.comm_hook == "powersgd" and job.train.warmup < first_compressed:
        yield (
            f"parallelism.comm_hook=powersgd starts compressing at step {first_compressed}: "
            f"use train.warmup={first_compressed} or more."
        )
    if has_backward and options.static_graph and job.microbatches > 1:
        yield (
            "parallelism.static_graph=true cannot skip the all-reduce, which gradient "
            "accumulation needs: use train.microbatches=1."
        )
    if job.compiler.backend and job.compiler.optimize_ddp and (options.bucket_cap_mb or 1) < 1:
        yield (
            f"parallelism.bucket_cap_mb={options.bucket_cap_mb} is under the 1 MB that "
            "compiler.optimize_ddp needs: use 1 or more, or compiler.optimize_ddp=false."
        )


def _ddp_warnings(job: "Job") -> Iterator[JobWarning]:
    if job.parallelism.skips_collectives:
        yield warnings.collectives_off()


def _fsdp1_unused(job: "Job") -> Unused:
    if job.parallelism.wrap == "root":
        yield _RESHARD, "with parallelism.wrap=root, because the root stays gathered for backward"
    if job.train.mode == "forward":
        yield "parallelism.reduce_dtype", NO_GRADIENTS


def _fsdp_unused(job: "Job") -> Unused:
    yield from _fsdp1_unused(job)
    if job.dims.pp > 1:
        yield _RESHARD, "in a pipeline, whose stages stay gathered"
    if job.train.mode == "forward":
        yield _RESHARD, "with train.mode=forward, where FSDP2 always reshards"
    if job.train.precision != "float8":
        yield "parallelism.float8_all_gather", "without train.precision=float8"


def _fsdp_conflicts(job: "Job") -> Iterator[str]:
    options, train = job.parallelism, job.train
    if options.offload and "fp16" in (train.precision, options.param_dtype):
        yield "fp16's gradient scaler cannot reach parallelism.offload's gradients: use bf16."
    gathers_float8 = options.float8_all_gather and train.precision == "float8"
    if gathers_float8 and train.float8_recipe != "tensorwise":
        yield (
            "parallelism.float8_all_gather needs one scale for each weight: "
            "use train.float8_recipe=tensorwise."
        )


def _fsdp_warnings(job: "Job") -> Iterator[JobWarning]:
    if job.parallelism.offload and job.device == "cpu":
        yield warnings.offload_on_cpu()


def _simple_fsdp_unused(job: "Job") -> Unused:
    under = f"under parallelism={job.parallelism.name}"
    if job.compiler.backend != "inductor":
        yield "parallelism.bucket_cap_mb", f"{under} without compiler=inductor"
    if job.compiler.backend in (None, "print", "eager"):
        yield _RESHARD, f"{under} unless backward is compiled"
    if job.train.mode == "forward":
        yield "parallelism.reduce_dtype", NO_GRADIENTS


def _simple_fsdp_conflicts(job: "Job") -> Iterator[str]:
    if job.compiler.backend and job.parallelism.checkpointing:
        yield (
            "torch cannot compile a checkpointed block under parallelism=simple_fsdp: "
            "use parallelism=fsdp, or compiler=eager."
        )


def _simple_fsdp_warnings(job: "Job") -> Iterator[JobWarning]:
    if job.compiler.backend != "inductor":
        yield warnings.unbucketed_gathers()


_RESHARD = "parallelism.reshard_after_forward"
_SHARDING_KEYS = (_RESHARD, "parallelism.param_dtype", "parallelism.reduce_dtype")
_DDP_KEYS = (
    *("parallelism.bucket_cap_mb", "parallelism.bucket_views", "parallelism.static_graph"),
    *("parallelism.find_unused_parameters", "parallelism.comm_hook", "parallelism.powersgd_rank"),
    "compiler.optimize_ddp",
)

# Keyed by the value of parallelism.data.
STRATEGIES = {
    "none": Strategy(
        "expbench.train.parallel.base:DataParallel",
        has_replicas=False,
        combines_with_model_axes=True,
    ),
    "ddp": Strategy(
        "expbench.train.parallel.ddp:Ddp",
        keys=(*_DDP_KEYS, "parallelism.comms"),
        unused=_ddp_unused,
        conflicts=_ddp_conflicts,
        warnings=_ddp_warnings,
        combines_with_model_axes=True,
        uses_ddp=True,
    ),
    "zero1": Strategy(
        "expbench.train.parallel.ddp:Zero1",
        keys=_DDP_KEYS,
        unused=_ddp_unused,
        conflicts=_ddp_conflicts,
        combines_with_model_axes=True,
        uses_ddp=True,
        shards_optimizer_only=True,
    ),
    "fsdp": Strategy(
        "expbench.train.parallel.fsdp:Fsdp",
        keys=(
            *(*_SHARDING_KEYS, "parallelism.wrap", "parallelism.replicate"),
            *("parallelism.offload", "parallelism.float8_all_gather"),
        ),
        unused=_fsdp_unused,
        conflicts=_fsdp_conflicts,
        warnings=_fsdp_warnings,
        combines_with_model_axes=True,
        gathers_in_hooks=True,
    ),
    "fsdp1": Strategy(
        "expbench.train.parallel.fsdp1:Fsdp1",
        keys=(*_SHARDING_KEYS, "parallelism.wrap"),
        unused=_fsdp1_unused,
        gathers_in_hooks=True,
    ),
    "simple_fsdp": Strategy(
        "expbench.train.parallel.simple_fsdp:SimpleFsdp",
        keys=(*_SHARDING_KEYS, "parallelism.bucket_cap_mb"),
        unused=_simple_fsdp_unused,
        conflicts=_simple_fsdp_conflicts,
        warnings=_simple_fsdp_warnings,
        gathers_in_graph=True,
    ),
}


def unused_strategy_keys(job: "Job") -> Unused:
    own = job.parallelism.strategy
    for key in dict.fromkeys(key for strategy in STRATEGIES.values() for key in strategy.keys):
        if key not in own.keys:
            users = ", ".join(name for name, other in STRATEGIES.items() if key in other.keys)
            yield key, f"under parallelism={job.parallelism.name}: it is for {users}"
    yield from own.unused(job)
