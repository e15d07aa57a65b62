"""Combinations of valid values that training cannot run, each with its reason and fix."""

import math
from collections.abc import Iterator

from expbench.config.mesh import round_up
from expbench.config.schema import ONE_STAGE_SCHEDULES, Job
from expbench.train.fine_tuning_conflicts import fine_tuning_conflicts
from expbench.train.plan import plan_of


def training_conflicts(job: Job) -> Iterator[str]:
    axes = _data_parallel, _tensor_parallel, _async_tp, _context_parallel, _experts, _pipeline
    for rules in (*axes, _compiler, _float8, _model, fine_tuning_conflicts):
        yield from rules(job)


def _data_parallel(job: Job) -> Iterator[str]:
    options, split = job.parallelism, job.dims.model
    if not options.strategy.has_replicas and job.dims.batch > 1:
        what, other = (f"takes {split} ranks", "fsdp") if split > 1 else ("is one process", "ddp")
        yield (
            f"parallelism={options.name} {what}, but world_size={job.world_size}: "
            f"use world_size={split}, or parallelism.data={other} for replicas."
        )
    if not options.strategy.combines_with_model_axes and split * job.dims.ep > 1:
        yield (
            f"parallelism.data={options.data} does not combine with tp, pp, cp or ep: "
            "use parallelism.data=fsdp, ddp or zero1."
        )
    yield from options.strategy.conflicts(job)


def _tensor_parallel(job: Job) -> Iterator[str]:
    ranks, model = job.dims.tp, job.model
    if ranks == 1:
        return
    if model.has_tp_plan is False:
        yield f"model={model.library or model.name} has no tensor-parallel plan: use pp or fsdp."
    if model.is_built_in:
        for name in _SPLIT_BY_TP:
            is_shared = name == "kv_heads" and ranks % model.args.get(name, 1) == 0
            if model.args.get(name, 0) % ranks and not is_shared:
                yield (
                    f"model.args.{name}={model.args[name]} does not divide among "
                    f"parallelism.tp={ranks} ranks: make it a multiple."
                )
    ranks *= job.dims.cp
    if job.parallelism.sequence_parallel and (job.train.seq_len or 0) % ranks:
        yield (
            f"train.seq_len={job.seq_len} does not divide among the {ranks} ranks of "
            f"parallelism.sequence_parallel: use {round_up(job.seq_len, ranks)}."
        )


def _async_tp(job: Job) -> Iterator[str]:
    options, ranks = job.parallelism, job.dims.tp
    if not options.async_tp or ranks == 1:
        return
    if job.device != "cuda" or job.shares_gpus:
        yield "parallelism.async_tp needs CUDA GPUs that share memory: set it to false."
    if job.compiler.backend != "inductor":
        yield "parallelism.async_tp is a pass of inductor: use compiler=inductor."
    if not options.sequence_parallel:
        yield (
            "parallelism.async_tp overlaps all-gathers and reduce-scatters: "
            "use parallelism.sequence_parallel=true."
        )
    if (per_node := job.cluster.ranks_per_node or job.cluster.gpus_per_node) % ranks:
        yield (
            f"parallelism.async_tp works within a node of {per_node} ranks: "
            "use a parallelism.tp that divides that."
        )


def _context_parallel(job: Job) -> Iterator[str]:
    ranks, model, chunks = job.dims.cp, job.model, 2 * job.dims.cp
    if ranks == 1:
        return
    if model.has_cp_support is False or (model.sizes and model.preset.cpu.seq_len is None):
        yield f"model={model.library or model.name} cannot split a sequence: use parallelism.cp=1."
    elif not model.is_custom and (job.train.seq_len or 0) % chunks:
        yield (
            f"train.seq_len={job.seq_len} does not divide into the {chunks} chunks of "
            f"parallelism.cp={ranks}: use {round_up(job.seq_len, chunks)}."
        )


def _experts(job: Job) -> Iterator[str]:
    model, dims, args = job.model, job.dims, job.model.args
    if not model.is_ours:
        return
    if "experts" not in args:
        if dims.ep > 1:
            yield f"model={model.name} has no experts: use model=moe, or parallelism.ep=1."
        return
    experts, top_k = args["experts"], args["top_k"]
    if top_k > experts:
        yield f"model.args.top_k={top_k} is more than model.args.experts={experts}: lower it."
    if experts % dims.ep:
        yield (
            f"model.args.experts={experts} does not divide among parallelism.ep={dims.ep} ranks: "
            f"use parallelism.ep={math.gcd(experts, dims.ep)}."
        )
    # Forced routing depends on a token's position in its rank's part of the sequence.
    parts = 2 * dims.cp if dims.cp > 1 else 1
    if job.parallelism.sequence_parallel:
        parts *= dims.tp
    multiple = parts * experts // math.gcd(experts, top_k)
    if job.verify and args["routing"] != "learned" and parts > 1 and job.seq_len % multiple:
        yield (
            f"model.args.routing={args['routing']} would route this split sequence unlike the "
            f"reference run: use train.seq_len={round_up(job.seq_len, multiple)}."
        )


def _float8(job: Job) -> Iterator[str]:
    if job.train.precision != "float8":
        return
    if job.device not in ("cpu", "cuda"):
        yield f"train.precision=float8 has no {job.device} kernel: use bf16."
    if job.parallelism.data in ("fsdp1", "simple_fsdp"):
        yield f"train.precision=float8 does not combine with {job.parallelism.data}: use fsdp."


def _pipeline(job: Job) -> Iterator[str]:
    options, ranks, microbatches = job.parallelism, job.dims.pp, job.microbatches
    if ranks == 1:
        return
    schedule = f"parallelism.schedule={options.schedule}"
    if job.shares_gpus_over_gloo:
        yield "gloo cannot send GPU tensors between pipeline stages: use cluster.share_gpus=nccl."
    if job.train.mode == "forward":
        yield "A pipeline schedule includes backward: use train.mode=backward or full."
    if options.schedule in ONE_STAGE_SCHEDULES and job.stages > ranks:
        yield f"{schedule} has one stage on each rank: use interleaved_1f1b or looped_bfs."
    if options.schedule == "zero_bubble_v" and job.stages != 2 * ranks:
        yield f"{schedule} has two stages on each rank: use parallelism.stages_per_rank=2."
    if options.split_points and len(options.split_points) != job.stages - 1:
        yield (
            f"parallelism.split_points names {len(options.split_points)} cuts, and "
            f"{job.stages} stages need {job.stages - 1}."
        )
    if options.schedule == "1f1b" and microbatches < ranks:
        yield f"{schedule} needs a microbatch for each stage: use train.microbatches={ranks}."
    is_interleaved = options.schedule in ("interleaved_1f1b", "zero_bubble")
    if is_interleaved and microbatches % max(1, microbatches // ranks):
        yield f"{schedule} needs equal rounds: make train.microbatches a multiple of {ranks}."
    if options.splits_backward and job.compiler.backend:
        yield f"{schedule} splits backward, which a compiled graph forbids: use compiler=eager."
    if options.splits_backward and options.checkpoints_selectively:
        yield (
            f"{schedule} splits backward, which selective checkpointing forbids: use "
            "parallelism.checkpointing=all."
        )


def _compiler(job: Job) -> Iterator[str]:
    compiler, parallelism = job.compiler, job.parallelism
    if compiler.backend is None:
        return
    if parallelism.gathers_in_hooks and job.dims.ep > 1:
        why = "FSDP gathers the experts of parallelism.ep in a hook inside each block"
        if compiler.fullgraph:
            yield f"{why}, which breaks the graph: use compiler.fullgraph=false."
        if parallelism.checkpoints_selectively:
            yield f"{why}, so that it cannot be both compiled and selective: use checkpointing=all."
    if parallelism.gathers_in_hooks and compiler.fullgraph and plan_of(job).compiles_root:
        yield (
            "compiler.fullgraph=true cannot hold for a whole model under FSDP, whose hooks break "
            "the graph at every block: use compiler.scope=blocks."
        )


def _model(job: Job) -> Iterator[str]:
    if job.train.channels_last and (job.parallelism.shards_parameters or job.dims.splits_weights):
        yield "train.channels_last needs whole weights: use parallelism=single, ddp or zero1."
    args, train = job.model.args, job.train
    if train.attention in ("efficient", "cudnn") and job.device != "cuda":
        yield f"train.attention={train.attention} has no {job.device} kernel: use flash or math."
    if not job.model.is_built_in:
        return

    gathers_half = job.parallelism.shards_parameters and job.parallelism.param_dtype in _HALF_DTYPES
    is_fp32 = train.precision == "fp32" and not gathers_half
    if train.attention in ("flash", "cudnn") and job.device == "cuda" and is_fp32:
        yield (
            f"train.attention={train.attention} has no CUDA kernel for fp32: "
            "use train.precision=bf16, or train.attention=efficient."
        )
    for name in _ATTENTION_DROPOUT:
        if train.attention == "flash" and job.device == "cpu" and args.get(name):
            yield (
                "train.attention=flash has no CPU kernel with dropout: "
                f"use train.attention=math or model.args.{name}=0."
            )
    for name in _POSITIONS:
        if name in args and job.seq_len > args[name]:
            yield (
                f"train.seq_len={job.seq_len} is more than {job.model.name}'s {args[name]} "
                f"positions: shorten it, or set model.args.{name}={job.seq_len}."
            )
    for dividend, divisor in _MUST_DIVIDE:
        if dividend in args and divisor in args and args[dividend] % args[divisor]:
            yield (
                f"model.args.{dividend}={args[dividend]} does not divide by "
                f"model.args.{divisor}={args[divisor]}: make it a multiple."
            )
    if args.get("head_width", 0) % 2:
        yield "model.args.head_width is odd, and rotary embeddings rotate pairs: make it even."
    derives_head_width = "width" in args and "heads" in args and "head_width" not in args
    if derives_head_width and args["width"] // args["heads"] % 2:
        yield (
            f"model.args.width={args['width']} gives each head an odd width, and rotary embeddings "
            f"rotate pairs of values: make it a multiple of {2 * args['heads']}."
        )


_HALF_DTYPES = ("bf16", "fp16")
# Arguments that mean the same in every built-in model that has them.
_ATTENTION_DROPOUT = ("attention_probs_dropout_prob", "attn_pdrop", "dropout_rate")
_POSITIONS = ("max_position_embeddings", "n_positions")
_SPLIT_BY_TP = (
    *("kv_heads", "heads", "ffn_width"),
    *("num_attention_heads", "intermediate_size", "n_head"),
)
_MUST_DIVIDE = (
    ("width", "heads"),
    ("heads", "kv_heads"),
    ("hidden_size", "num_attention_heads"),
    ("n_embd", "n_head"),
    ("text_width", "text_heads"),
    ("vision_width", "vision_heads"),
)
