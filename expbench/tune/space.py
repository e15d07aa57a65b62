"""The set-ups that `expbench tune` tries if the user lists none. All compute the same step."""

from collections.abc import Collection, Iterator
from itertools import product

from expbench.config.keys import flatten, spell
from expbench.config.limits import LOSS_CHUNKS
from expbench.config.schema import Job
from expbench.config.stock import default_job
from expbench.results.prediction import Traits

Overrides = dict[str, str]

_AXES = ("tp", "pp", "cp", "ep")
_OPTIONS = "replicate checkpointing schedule reshard_after_forward bucket_cap_mb sequence_parallel"
# The keys that may be varied, besides the groups `parallelism` and `compiler`.
KEYS = (
    *(f"parallelism.{name}" for name in (*_AXES, *_OPTIONS.split(), "loss_parallel")),
    *("compiler.scope", "train.microbatches", "train.loss_chunks", "data.workers"),
)
_LARGEST_AXIS = 8
_LONG_SEQUENCE = 8192  # context parallelism can pay off from this length on
_BUCKETS_MB = (1, 5, 100)  # besides the default
_MAX_MICROBATCH_COUNTS = 5
_WORKERS = (2, 4, 8)


def fixed_keys(job: Job, given: Collection[str]) -> set[str]:
    """The keys that the user set, on the command line or in a YAML file. They are not varied."""
    usual, settings = flatten(default_job(job.stock)), flatten(job)
    fixed = {key for key in settings if settings[key] != usual[key]} | set(given)
    if fixed & {"parallelism.name", "parallelism.data", "parallelism.replicate"}:
        fixed.add("parallelism")
    if any(getattr(job.parallelism, axis) == "auto" for axis in _AXES):
        fixed.add("parallelism")
    if any(key.startswith("compiler") for key in fixed):
        fixed.add("compiler")
    return fixed


def meshes(start: Job, traits: Traits, fixed: Collection[str]) -> Iterator[Overrides]:
    """Every way to split the ranks. `start` is resolved, and has no overrides of its own."""
    if "parallelism" in fixed:
        yield {}
        return
    world = start.processes
    per_node = min(world, start.cluster.ranks_per_node or world)
    can_split = not traits.has_own_step
    has_tp_plan = start.model.has_tp_plan is not False and not start.model.lora.rank
    is_long = (start.train.seq_len or 0) >= _LONG_SEQUENCE
    sizes = {
        "tp": _divisors(per_node, can_split and has_tp_plan),
        "pp": [n for n in _divisors(world, can_split) if n <= max(2, traits.blocks)],
        "cp": _divisors(world, can_split and is_long),
        "ep": _divisors(traits.experts or 1, can_split),
    }
    pinned = [axis for axis in _AXES if f"parallelism.{axis}" in fixed]
    sizes |= {axis: [getattr(start.dims, axis)] for axis in pinned}
    for chosen in product(*sizes.values()):
        axes = dict(zip(sizes, chosen, strict=True))
        replicas, rest = divmod(world, axes["tp"] * axes["pp"] * axes["cp"])
        if rest or (world // axes["pp"]) % axes["ep"]:
            continue
        own = {f"parallelism.{x}": str(n) for x, n in axes.items() if n > 1 and x not in pinned}
        for strategy in _strategies(replicas, axes, nodes=world // axes["pp"] // per_node):
            yield strategy | own


def variants(
    job: Job, traits: Traits, fixed: Collection[str], chunks_loss: bool = False
) -> list[Overrides]:
    """Every combination of the other settings, for a resolved job. The first changes none."""
    choices = [
        [{}, *options]
        for options in map(list, _options(job, traits, chunks_loss))
        if not any(key in fixed for option in options for key in option)
    ]
    return [
        {key: value for option in chosen for key, value in option.items()}
        for chosen in product(*choices)
    ]


def _strategies(replicas: int, axes: dict[str, int], nodes: int) -> Iterator[Overrides]:
    if replicas * axes["cp"] * axes["ep"] == 1:
        yield {"parallelism": next((axis for axis in ("pp", "tp") if axes[axis] > 1), "single")}
        return
    yield from ({"parallelism": name} for name in ("ddp", "zero1", "fsdp"))
    if 1 < nodes < replicas and replicas % nodes == 0:  # shard within a node, and replicate across
        yield {"parallelism": "hsdp", "parallelism.replicate": str(nodes)}


def _options(job: Job, traits: Traits, chunks_loss: bool) -> Iterator[Iterator[Overrides]]:
    def values(key: str, *options: object) -> Iterator[Overrides]:
        return ({key: spell(option)} for option in options)

    dims, options = job.dims, job.parallelism
    blocks = {"compiler.scope": "blocks"} if traits.blocks else {}  # one compile serves all blocks
    yield iter([{"compiler": "inductor"} | blocks])
    if traits.blocks:
        yield values("parallelism.checkpointing", "selective", "all")
    if not traits.has_own_step:
        yield values("train.microbatches", *_microbatch_counts(job))
    if chunks_loss and dims.pp == 1:
        yield values("train.loss_chunks", LOSS_CHUNKS)
    if dims.pp > 1:
        schedules = ("interleaved_1f1b", "zero_bubble") if traits.blocks >= 2 * dims.pp else ()
        yield values("parallelism.schedule", *schedules)
    elif options.data == "fsdp":
        yield values("parallelism.reshard_after_forward", False)
    if job.wraps_in_ddp and dims.batch > 1:
        # A cap above the gradients' total size gives one bucket, as the default of 25 may already.
        total_mb = traits.gradient_bytes / 2**20
        caps = [cap for cap in _BUCKETS_MB if min(cap, 25) < total_mb]
        yield values("parallelism.bucket_cap_mb", *caps)
    if dims.tp > 1 and traits.reads_tokens:
        keys = ["sequence_parallel"]
        if job.model.is_ours:
            keys.append("loss_parallel")
        yield iter([{f"parallelism.{key}": "true" for key in keys}])
    if traits.has_indexed_dataset:  # workers would change which samples an IterableDataset gives
        yield values("data.workers", *_WORKERS)


def _microbatch_counts(job: Job) -> list[int]:
    """Microbatch counts other than the job's own, each at least twice the one before."""
    size, ranks, counts = job.batch_size, job.dims.pp, list[int]()
    for count in range(ranks, size + 1, ranks):
        if size % count == 0 and (not counts or count >= 2 * counts[-1]):
            counts.append(count)
    if len(counts) > _MAX_MICROBATCH_COUNTS:  # few are fastest, and many need the least memory
        counts = [*counts[:3], counts[(len(counts) + 1) // 2], counts[-1]]
    return [count for count in counts if count != job.microbatches]


def _divisors(number: int, is_allowed: bool) -> list[int]:
    return [n for n in range(1, _LARGEST_AXIS + 1 if is_allowed else 2) if number % n == 0]
