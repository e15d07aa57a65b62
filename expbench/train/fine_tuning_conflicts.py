"""What LoRA, a chunked loss and master weights cannot be combined with, as far as keys show."""

from collections.abc import Iterator

from expbench.config.schema import Job


def fine_tuning_conflicts(job: Job) -> Iterator[str]:
    for rules in (_lora, _loss_chunks, _master_weights):
        yield from rules(job)


def _lora(job: Job) -> Iterator[str]:
    model, targets = job.model, job.model.lora.targets
    if not model.lora.rank:
        return
    if model.is_custom:
        yield "model.lora does not act on your own model: call get_peft_model in its factory."
    elif not model.is_from_transformers:
        yield (
            f"model.lora is for transformers models, and model={model.library or model.name} is "
            "not one: use model=hf with a model.name, or model=hf_gpt2."
        )
    if "all-linear" in targets and len(targets) > 1:
        yield "model.lora.targets takes all-linear or names of layers, and not both."
    if job.dims.tp > 1:
        yield "Tensor parallelism cannot split model.lora's adapters: use parallelism=fsdp."
    if job.train.precision == "float8":
        yield "train.precision=float8 does not combine with model.lora: use bf16 or pure_bf16."


def _loss_chunks(job: Job) -> Iterator[str]:
    model, chunks = job.model, job.train.loss_chunks
    if chunks == 1:
        return
    key = f"train.loss_chunks={chunks}"
    if model.has_chunkable_loss is False:
        yield (
            f"{key} is for llama, moe and transformers' causal language models, and "
            f"model={model.library or model.name} is none of them. Use train.loss_chunks=1."
        )
    elif not model.is_custom and chunks > (positions := job.seq_len // job.dims.cp):
        yield f"{key} is more than a rank's {positions} positions: use {positions} at most."
    if job.dims.pp > 1:
        yield (
            f"{key} needs the labels inside the model, and a pipeline gives them only to its "
            "loss: use more train.microbatches instead."
        )
    if job.parallelism.strategy.gathers_in_graph:
        yield f"{key} would make simple_fsdp gather the head for each slice: use parallelism=fsdp."


def _master_weights(job: Job) -> Iterator[str]:
    train, options, key = job.train, job.parallelism, "train.master_weights=true"
    if not train.master_weights:
        return
    if not train.weights_dtype:
        yield (
            f"{key} is for 16-bit weights, and those of train.precision={train.precision} are in "
            "fp32 already: use train.precision=pure_bf16."
        )
    elif options.shards_parameters and options.param_dtype != train.weights_dtype:
        yield (
            f"{key} gathers the weights in {train.weights_dtype}, and not in "
            f"parallelism.param_dtype={options.param_dtype}: unset that."
        )
    if job.model.lora.rank:
        yield f"{key} is not needed with model.lora, whose adapters stay in fp32: unset it."
    if job.has_master_copy and options.skips_collectives:
        yield f"{key} does not combine with parallelism.comms=false: unset one of them."
    if job.has_master_copy and job.dims.pp > 1 and options.splits_backward:
        yield (
            f"parallelism.schedule={options.schedule} adds up gradients in 16 bits, which {key} "
            "rules out: use interleaved_1f1b."
        )
