"""Combinations of good values that cannot run, each with its reason and mend."""

from collections.abc import Iterator

from expbench.config.errors import Conflict
from expbench.config.keys import spell
from expbench.config.mesh import round_up
from expbench.config.schema import ONE_STAGE_SCHEDULES, POWERSGD_PLAIN_STEPS, Job


def check_conflicts(job: Job) -> None:
    training = (_data_parallel, _tensor_parallel, _pipeline, _compiler, _model, _profiler)
    for rules in training if job.task == "train" else (_collectives,):
        for reason in rules(job):
            raise Conflict(reason)


def _data_parallel(job: Job) -> Iterator[str]:
    options, split = job.parallelism, job.tensor_ranks * job.pipeline_ranks
    if options.data == "none" and job.data_parallel_ranks > 1:
        what, other = (f"takes {split} ranks", "fsdp") if split > 1 else ("is one process", "ddp")
        yield (
            f"parallelism={options.name} {what}, but world_size={job.ranks}: "
            f"use world_size={split}, or parallelism.data={other} for replicas."
        )
    if options.data not in ("none", "fsdp") and split > 1:
        yield (
            f"parallelism={options.name} does not combine with parallelism.tp or parallelism.pp: "
            "use parallelism=fsdp_tp, fsdp_pp or 3d."
        )
    if not options.uses_ddp or job.train.mode == "forward":
        return
    if options.comm_hook == "powersgd" and job.train.warmup <= POWERSGD_PLAIN_STEPS:
        yield (
            f"parallelism.comm_hook=powersgd starts compressing at step {POWERSGD_PLAIN_STEPS + 1}"
            f": use train.warmup={POWERSGD_PLAIN_STEPS + 1} or more."
        )
    if options.static_graph and job.microbatches > 1:
        yield (
            "parallelism.static_graph=true cannot put off the all-reduce, as accumulation does: "
            "use train.microbatches=1."
        )


def _tensor_parallel(job: Job) -> Iterator[str]:
    ranks, model = job.tensor_ranks, job.model
    if ranks == 1:
        return
    if model.has_tp_plan is False:
        yield f"model={model.library or model.name} has no tensor-parallel plan: use pp or fsdp."
    for name in _SPLIT_BY_TP if model.is_built_in else ():
        if model.args.get(name, 0) % ranks:
            yield (
                f"model.args.{name}={model.args[name]} does not divide among "
                f"parallelism.tp={ranks} ranks: make it a multiple."
            )
    if job.parallelism.sequence_parallel and (job.train.seq_len or 0) % ranks:
        yield (
            f"train.seq_len={job.seq_len} does not divide among the {ranks} ranks of "
            f"parallelism.sequence_parallel: use {round_up(job.seq_len, ranks)}."
        )


def _pipeline(job: Job) -> Iterator[str]:
    options, ranks, microbatches = job.parallelism, job.pipeline_ranks, job.microbatches
    if ranks == 1:
        return
    schedule = f"parallelism.schedule={options.schedule}"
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
        yield f"{schedule} needs even rounds: make train.microbatches a multiple of {ranks}."
    if options.schedule.startswith("zero_bubble") and job.compiler.backend:
        yield f"{schedule} splits backward, which a compiled graph forbids: use compiler=eager."


def _compiler(job: Job) -> Iterator[str]:
    compiler, parallelism = job.compiler, job.parallelism
    if compiler.backend is None:
        return
    if parallelism.uses_ddp and compiler.optimize_ddp and (parallelism.bucket_cap_mb or 1) < 1:
        yield (
            f"parallelism.bucket_cap_mb={spell(parallelism.bucket_cap_mb)} is under the 1 MB that "
            "compiler.optimize_ddp needs: use 1 or more, or compiler.optimize_ddp=false."
        )
    if parallelism.data == "simple_fsdp" and parallelism.checkpointing:
        yield (
            "torch cannot compile a checkpointed block under parallelism=simple_fsdp: "
            "use parallelism=fsdp, or compiler=eager."
        )
    if parallelism.gathers_in_hooks and compiler.fullgraph and compiler.scope == "model":
        yield (
            "compiler.fullgraph=true cannot hold for a whole model under FSDP, whose hooks break "
            "the graph at every block: use compiler.scope=blocks."
        )


def _model(job: Job) -> Iterator[str]:
    args, train = job.model.args, job.train
    if train.attention in ("efficient", "cudnn") and job.device != "cuda":
        yield f"train.attention={train.attention} has no {job.device} kernel: use flash or math."
    if not job.model.is_built_in:
        return

    gathers_half = job.parallelism.shards_parameters and job.parallelism.param_dtype in _HALVES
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


def _profiler(job: Job) -> Iterator[str]:
    profiler = job.profiler
    if profiler.nsys and job.device != "cuda":
        yield f"profiler=nsys needs CUDA, and the device is {job.device}: use profiler=trace."
    if profiler.nsys and (profiler.trace or profiler.memory):
        yield "Nsight Systems and torch's profiler cannot share a GPU: use profiler=nsys alone."
    if job.profiled_ranks[-1] >= job.ranks:
        yield (
            f"profiler.ranks names rank {job.profiled_ranks[-1]}, but world_size={job.ranks}: "
            f"use ranks 0 to {job.ranks - 1}."
        )


def _collectives(job: Job) -> Iterator[str]:
    if job.ranks == 1 and "send_recv" in job.collectives.ops:
        yield "send_recv needs two ranks: use world_size=2, or other collectives.ops."


_HALVES = ("bf16", "fp16")
# Arguments that mean the same in every built-in model that has them.
_ATTENTION_DROPOUT = ("attention_probs_dropout_prob", "attn_pdrop", "dropout_rate")
_POSITIONS = ("max_position_embeddings", "n_positions")
_SPLIT_BY_TP = ("kv_heads", "ffn_width", "num_attention_heads", "intermediate_size", "n_head")
_MUST_DIVIDE = (
    ("width", "heads"),
    ("heads", "kv_heads"),
    ("hidden_size", "num_attention_heads"),
    ("n_embd", "n_head"),
    ("text_width", "text_heads"),
    ("vision_width", "vision_heads"),
)
