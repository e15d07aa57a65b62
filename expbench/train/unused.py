"""The keys that have no effect in a particular training job."""

from expbench.config.effects import keys_of
from expbench.config.schema import Job
from expbench.config.strategies import Unused, unused_strategy_keys


def unused_training_keys(job: Job) -> Unused:
    for rules in (_model, unused_strategy_keys, _model_parallel, _compiler, _data, _train):
        yield from rules(job)


def _model(job: Job) -> Unused:
    model = job.model
    if not model.sizes:
        yield "model.size", f"on model={model.name}, which has one size"
    if not model.is_custom:
        yield "model.factory", f"on model={model.name}: use model=custom"
    if model.library not in ("hf", "timm"):
        yield "model.pretrained", f"on model={model.name}: it is for hf and timm"
    if not model.lora.rank:
        yield keys_of("model.lora", "targets alpha dropout"), "without model.lora.rank"
    if model.library != "torchbench":
        yield "model.checkout", f"on model={model.name}: it is for torchbench"
    if model.is_custom:
        yield "train.seq_len", "on your own model: pass it to the factory in model.args"
    elif model.preset.cpu.seq_len is None:
        yield "train.seq_len", f"on model={model.name}, whose inputs are not sequences"


def _model_parallel(job: Job) -> Unused:
    under = f"under parallelism={job.parallelism.name}"
    if job.dims.tp == 1:
        names = "sequence_parallel loss_parallel async_tp"
        yield keys_of("parallelism", names), f"{under}: it is for tp"
    if job.dims.pp == 1:
        names = "schedule stages_per_rank split split_points"
        yield keys_of("parallelism", names), f"{under}: it is for pp"
    if job.parallelism.split_points:
        yield "parallelism.split", "when parallelism.split_points names the cuts"


def _compiler(job: Job) -> Unused:
    if job.compiler.backend is None:
        names = "mode scope dynamic fullgraph optimize_ddp activation_memory_budget"
        yield keys_of("compiler", names), "without compilation: try compiler=inductor"
    if job.train.loss_chunks > 1:
        yield "compiler.scope", "with train.loss_chunks, where only the blocks are compiled"
    if job.compiler.backend != "inductor":
        yield "compiler.mode", f"on backend {job.compiler.backend}: it is for inductor"
    if job.compiler.backend in ("eager", "print"):
        yield "compiler.activation_memory_budget", "unless backward is compiled"


def _data(job: Job) -> Unused:
    if job.model.builder.startswith("expbench.") and not job.model.is_custom:
        reason = f"on model={job.model.name}, which has no dataset: it is for Workload.dataset"
        yield keys_of("data", "workers prefetch pin_memory synthetic"), reason
    if job.data.synthetic:
        yield keys_of("data", "workers prefetch pin_memory"), "with data.synthetic=true"
    if not job.data.workers:
        yield "data.prefetch", "with data.workers=0"
    if job.device == "cpu":
        yield "data.pin_memory", "on CPU"


def _train(job: Job) -> Unused:
    train = job.train
    if job.device == "cpu":
        yield "train.tf32", "on CPU"
    if train.precision != "float8":
        yield "train.float8_recipe", "without train.precision=float8"
    if job.device != "cuda":
        yield keys_of("train", "cudnn_tf32 cudnn_benchmark"), "without cuDNN"
    if train.mode != "full":
        names = "optimizer fused_optimizer lr clip_norm"
        yield keys_of("train", names), f"with train.mode={train.mode}: use train.mode=full"
    if train.optimizer == "none":
        yield keys_of("train", "fused_optimizer lr"), "with train.optimizer=none"
    if train.optimizer == "sgd":
        yield "train.fused_optimizer", "with train.optimizer=sgd, which is one kernel already"
