"""Combinations of good values that cannot run, each with its reason and mend."""

from collections.abc import Iterator

from expbench.config.errors import Conflict
from expbench.config.keys import spell
from expbench.config.schema import Job


def check_conflicts(job: Job) -> None:
    for rules in (_parallelism, _compiler, _model):
        for reason in rules(job):
            raise Conflict(reason)


def _parallelism(job: Job) -> Iterator[str]:
    parallelism = job.parallelism
    if parallelism.data == "none" and job.data_parallel_ranks > 1:
        yield (
            f"parallelism={parallelism.name} is one process, but world_size={job.ranks}: "
            "use world_size=1 or parallelism=ddp."
        )


def _compiler(job: Job) -> Iterator[str]:
    compiler, parallelism = job.compiler, job.parallelism
    if compiler.backend is None:
        return
    if parallelism.data == "ddp" and compiler.optimize_ddp and (parallelism.bucket_cap_mb or 1) < 1:
        yield (
            f"parallelism.bucket_cap_mb={spell(parallelism.bucket_cap_mb)} is under the 1 MB that "
            "compiler.optimize_ddp needs: use 1 or more, or compiler.optimize_ddp=false."
        )
    if parallelism.shards_parameters and compiler.fullgraph and compiler.scope == "model":
        yield (
            "compiler.fullgraph=true cannot hold for a whole model under FSDP, whose hooks break "
            "the graph at every block: use compiler.scope=blocks."
        )


def _model(job: Job) -> Iterator[str]:
    args, train = job.model.args, job.train
    if train.attention in ("efficient", "cudnn") and job.device != "cuda":
        yield f"train.attention={train.attention} has no {job.device} kernel: use flash or math."
    if job.model.is_custom:
        return

    if train.attention == "flash" and job.device == "cpu" and args.get(_ATTENTION_DROPOUT):
        yield (
            "train.attention=flash has no CPU kernel with dropout: "
            f"use train.attention=math or model.args.{_ATTENTION_DROPOUT}=0."
        )
    if train.seq_len and train.seq_len > args.get(_POSITIONS, train.seq_len):
        yield (
            f"train.seq_len={train.seq_len} is more than {job.model.name}'s {args[_POSITIONS]} "
            f"positions: shorten it, or set model.args.{_POSITIONS}={train.seq_len}."
        )
    for whole, parts in _MUST_DIVIDE:
        if whole in args and parts in args and args[whole] % args[parts]:
            yield (
                f"model.args.{whole}={args[whole]} does not divide by "
                f"model.args.{parts}={args[parts]}: make it a multiple."
            )
    if "width" in args and "heads" in args and args["width"] // args["heads"] % 2:
        yield (
            f"model.args.width={args['width']} gives each head an odd width, and rotary positions "
            f"turn pairs: make it a multiple of {2 * args['heads']}."
        )


# Arguments that mean the same in every built-in model that has them.
_ATTENTION_DROPOUT = "attention_probs_dropout_prob"
_POSITIONS = "max_position_embeddings"
_MUST_DIVIDE = (("width", "heads"), ("heads", "kv_heads"), ("hidden_size", "num_attention_heads"))
