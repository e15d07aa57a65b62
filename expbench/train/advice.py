"""What to do about a rank's error. It never advises a setting that the job already has."""

from expbench.config.schema import Job

# The wording of FSDP1, FSDP2 and ZeRO.
_MIXED_DTYPES = ("with uniform dtype", "uniform original parameter dtype", "same dense type")


def mixed_dtypes(text: str) -> str | None:
    if not any(words in text for words in _MIXED_DTYPES):
        return None
    return (
        "The model mixes dtypes, as fp32 LoRA adapters on bf16 weights do, and this parallelism "
        "needs one: use train.precision=pure_bf16, or parallelism=ddp. parallelism=fsdp and zero1 "
        "only need the trained weights to agree."
    )


def explanation(text: str, job: Job) -> str | None:
    """A clearer message for a torch error whose cause is known. None for any other."""
    train, parallelism = job.train, job.parallelism
    # torch's other errors name find_unused_parameters too, some as the cause.
    if "Expected to have finished reduction" in text and not parallelism.find_unused_parameters:
        return (
            "Some parameters got no gradient, which DDP does not expect: "
            "use parallelism.find_unused_parameters=true."
        )
    if "No available kernel" in text and train.attention != "auto":
        precision = "train.precision=bf16, or " if train.precision == "fp32" else ""
        return (
            "The kernel that train.attention names cannot take this model's attention, and the "
            f"rank's log says why: try {precision}train.attention=auto."
        )
    if "is not attached to a `Trainer`" in text:
        return (
            "The LightningModule uses self.trainer, but a model from a factory has no Trainer: "
            "measure your training script instead, with script.path."
        )
    is_selective = parallelism.checkpoints_selectively
    if "cached during selective activation checkpoint has been mutated" in text and is_selective:
        return (
            "The model changes a matmul's output in place, but selective checkpointing saves that "
            "output: pass inplace=False, or use parallelism.checkpointing=all."
        )
    if "got an empty parameter list" in text and parallelism.data == "fsdp1":
        return (
            "An optimizer got no parameters. If they are chosen by shape, as for Muon, note that "
            "fsdp1 flattens them: use parallelism=fsdp."
        )
    if "does not support sparse gradients" in text and train.optimizer != "sgd":
        return (
            "The model has sparse gradients, which the optimizer cannot take: use "
            "train.optimizer=sgd, or give a Workload optimizers that can."
        )
    return None


def out_of_memory_fix(job: Job) -> str:
    if job.parallelism.shards_parameters:
        return "Lower train.batch_size, or raise train.microbatches or world_size."
    return "Lower train.batch_size, raise train.microbatches, or use parallelism=fsdp."
