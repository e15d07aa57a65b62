"""The settings that save memory and keep the training the same, and the job that they give."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from expbench.config.errors import Conflict
from expbench.config.keys import flatten, spell, updated
from expbench.config.limits import LOSS_CHUNKS
from expbench.config.schema import Job
from expbench.prediction.resolve import resolve_for
from expbench.results.prediction import Traits
from expbench.sweep.fixes import Shortage
from expbench.sweep.tasks import check_job, unused_settings

Settings = Mapping[str, Any]
Option = tuple[str, list[Settings]]  # a name, and its levels from the mildest to the strongest

# The options that the search treats apart.
MICROBATCHES, SHARDING, TP, OFFLOAD, RANKS = "microbatches", "sharding", "tp", "offload", "ranks"
LOSS, CHECKPOINTING = "loss", "checkpointing"
_RANK_FACTORS = (2, 4, 8, 16, 32, 64)
_MICROBATCH_SIZE = "microbatch_size"  # not a key: their number also depends on a rank's batch
_DATA_KEY, _TP_KEY = "parallelism.data", "parallelism.tp"
_THREADS = "cluster.threads_per_rank"
_PLAIN_PRESETS = ("single", "ddp", "zero1")  # those that set nothing but the strategy


@dataclass
class Changed:
    job: Job
    overrides: list[str]
    edits: list[str] = field(default_factory=list)


class ModelOptions:
    """For a model that expbench builds."""

    def __init__(self, shortage: Shortage, traits: Traits) -> None:
        self.shortage, self._traits = shortage, traits
        self._job = resolve_for(shortage.job, shortage.profile)[0]
        self._per_node = self._job.cluster.ranks_per_node or 1
        self._keeps_microbatch_size = traits.mixes_samples or traits.has_own_step

    def options(self) -> Iterator[Option]:
        """Those that usually cost the least time come first."""
        job, traits = self._job, self._traits
        train, parallelism = job.train, job.parallelism
        if train.attention == "math":
            yield "attention", [{"train.attention": "auto"}]
        if job.model.args.get("_attn_implementation") == "eager":
            yield "eager attention", [{"model.args._attn_implementation": "sdpa"}]
        if not train.fused_optimizer:
            yield "optimizer", [{"train.fused_optimizer": True}]
        if not parallelism.bucket_views:
            yield "buckets", [{"parallelism.bucket_views": True}]
        if parallelism.schedule == "gpipe":
            yield "schedule", [{"parallelism.schedule": "1f1b"}]
        if job.dims.tp > 1 and traits.reads_tokens:
            yield "sequence", [{"parallelism.sequence_parallel": True}]
        if not self._keeps_microbatch_size:
            yield MICROBATCHES, [{_MICROBATCH_SIZE: x} for x in smaller(job.microbatch_size)]
        yield SHARDING, self._sharding()
        has_logits = traits.reads_tokens and job.model.has_chunkable_loss is not False
        if has_logits and train.loss_chunks < LOSS_CHUNKS:
            yield LOSS, [{"train.loss_chunks": LOSS_CHUNKS}]
        if traits.blocks:
            yield CHECKPOINTING, checkpointing_levels(parallelism.checkpointing)
        if job.device != "cpu":
            yield TP, [self._with_tp(n) for n in (2, 4, 8) if n > job.dims.tp]
            yield OFFLOAD, [{_DATA_KEY: "fsdp", "parallelism.offload": True}]
        yield RANKS, more_ranks(job)

    def changed(self, settings: Settings) -> Changed:
        """Raises Conflict if the result could not run, or would train differently."""
        changes = dict(settings)
        size = changes.pop(_MICROBATCH_SIZE, self._job.microbatch_size)
        changes |= self._mesh_and_batch(changes, size)
        args = self._job.model.args
        own_args = {x.rpartition(".")[2]: changes[x] for x in changes if "model.args." in x}
        keys = {key: value for key, value in changes.items() if "model.args." not in key}
        job = updated(self._job, keys | {"model.args": args | own_args})
        has_own_threads = _THREADS in self.shortage.overrides
        if "world_size" in keys and self.shortage.profile.is_calibrated and not has_own_threads:
            job = updated(job, {_THREADS: None})  # more ranks share the same cores
        job, _ = resolve_for(job, self.shortage.profile)
        check_job(job)
        return Changed(job, self._overrides(job, changes))

    def _sharding(self) -> list[Settings]:
        parallelism = self._job.parallelism
        if not parallelism.shards_parameters:
            names = ["fsdp"] if parallelism.data == "zero1" else ["zero1", "fsdp"]
            return [{_DATA_KEY: name} for name in names]
        frees_blocks = {"parallelism.wrap": "blocks", "parallelism.reshard_after_forward": True}
        replicas = smaller(self._job.dims.replicate)
        return [frees_blocks, *(frees_blocks | {"parallelism.replicate": n} for n in replicas)]

    def _with_tp(self, ranks: int) -> Settings:
        if self._traits.reads_tokens:
            return {_TP_KEY: ranks, "parallelism.sequence_parallel": True}
        return {_TP_KEY: ranks}

    def _mesh_and_batch(self, changes: Settings, size: int) -> dict[str, Any]:
        """Divides the same global batch. Ranks that it has no samples for go to tp."""
        job, dims = self._job, self._job.dims
        ranks, tp = changes.get("world_size", job.processes), changes.get(_TP_KEY, dims.tp)
        replicas, rest = divmod(ranks, tp * dims.pp * dims.cp)
        if rest:
            raise Conflict("The ranks do not divide among the axes.")
        total = job.batch_size * replicas if self.shortage.batch_may_grow else job.global_batch_size
        smallest = dims.pp * (job.microbatch_size if self._keeps_microbatch_size else 1)
        while replicas != dims.batch and total % (replicas * smallest) and replicas % 2 == 0:
            replicas, tp = replicas // 2, tp * 2
        batch, rest = divmod(total, replicas)
        largest = max(1, min(size, batch // dims.pp))
        size = next(n for n in range(largest, 0, -1) if batch % n == 0)
        if rest or (self._keeps_microbatch_size and size != job.microbatch_size):
            raise Conflict("The global batch does not divide among the ranks.")
        if tp != dims.tp and (tp > self._per_node or self._traits.has_own_step):
            raise Conflict("The model cannot be split among so many ranks.")

        found = {
            "train.batch_size": batch,
            "train.global_batch_size": total,
            "train.microbatches": batch // size,
        }
        if tp != dims.tp:
            found |= self._with_tp(tp)
        if replicas * dims.cp == 1 and "parallelism.offload" not in changes:
            found[_DATA_KEY] = job.parallelism.data  # there is nothing to shard over
        elif changes.get(_DATA_KEY, job.parallelism.data) == "none":
            found[_DATA_KEY] = "ddp"
        return found

    def _overrides(self, job: Job, changes: Settings) -> list[str]:
        """What to add to the user's command, where `auto` and unset values follow the others."""
        before, given, preset = self._job, self.shortage.overrides, self._job.parallelism.name
        usual, unused = flatten(before), unused_settings(job)
        typed = {k: x for k, x in changes.items() if x != usual.get(k) and k not in unused}
        if given.get("train.batch_size") == "max":
            typed.pop("train.global_batch_size", None)
        gains_replicas = _DATA_KEY in typed and not before.parallelism.strategy.has_replicas
        if job.dims.sizes != before.dims.sizes or gains_replicas:
            typed["world_size"] = job.processes
            for axis in ("tp", "pp", "cp", "ep"):
                if preset == axis or given.get(f"parallelism.{axis}") == "auto":
                    typed[f"parallelism.{axis}"] = getattr(job.dims, axis)
        if "train.batch_size" in typed and job.dims.pp > 1:
            typed["train.microbatches"] = job.microbatches
        if _DATA_KEY in typed and preset in _PLAIN_PRESETS and _DATA_KEY not in given:
            typed["parallelism"] = typed.pop(_DATA_KEY)
        return typed_overrides(typed)


def typed_overrides(settings: Settings) -> list[str]:
    words = {key: spell(value) for key, value in settings.items()}
    if words.get("parallelism.checkpointing") == "1":
        words["parallelism.checkpointing"] = "all"
    order = sorted(words, key=lambda key: (key != "world_size", key != "parallelism", key))
    return [f"{key}={words[key]}" for key in order]


def smaller(size: int) -> list[int]:
    """Divisors of `size`, each at most half of the one before."""
    low = [n for n in range(1, math.isqrt(size) + 1) if size % n == 0]
    found = [size]
    for divisor in sorted({*low, *(size // n for n in low)}, reverse=True):
        if 2 * divisor <= found[-1]:
            found.append(divisor)
    return found[1:]


def checkpointing_levels(current: int | str) -> list[Settings]:
    if current == 1:
        return []
    values = ["selective", "selective_half", 1]
    if current:
        values = values[1:] if current == "selective" else [1]
    return [{"parallelism.checkpointing": value} for value in values]


def more_ranks(job: Job) -> list[Settings]:
    return [{"world_size": factor * job.processes} for factor in _RANK_FACTORS]
