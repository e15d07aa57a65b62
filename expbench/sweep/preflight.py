"""The checks that need torch. It takes seconds to import, so it is asked only where it must be."""

import msgspec

from expbench.clusters.probe import ask_torch
from expbench.config.errors import ConfigError, Conflict, suggest
from expbench.config.keys import updated
from expbench.config.schema import Job, Parallelism, Train

_COMMON_BACKENDS = ("inductor", "aot_eager", "cudagraphs", "eager", "print")


def check_backend(job: Job) -> None:
    backend = job.compiler.backend
    if backend is None or backend in _COMMON_BACKENDS or ":" in backend:
        return
    factory = [job.model.factory] if job.model.factory and job.model.is_custom else []
    if backend not in (known := ask_torch(job.env, "backends", *factory)):
        hint = suggest(backend, [*known, "print"], prefix="compiler.backend=")
        raise ConfigError(f"compiler.backend={backend} is not registered with torch. {hint}")


def reads_tokens(job: Job) -> bool:
    """False if a model from the hub turns out not to. Raises if it cannot be built, or split."""
    model, options = job.model, job.parallelism
    if model.library not in ("hf", "timm") and not (model.is_custom and job.tensor_ranks > 1):
        return True
    # Only what bears on the answer, so that one question serves many of a sweep's jobs.
    split = Parallelism(
        tp=options.tp,
        sequence_parallel=options.sequence_parallel,
        loss_parallel=options.loss_parallel,
    )
    question = Job(
        model=updated(model, {"pretrained": False}),
        parallelism=split,
        train=Train(batch_size=2, global_batch_size=2, seq_len=job.train.seq_len),
        world_size=job.tensor_ranks,
        device="cpu",
    )
    answer = ask_torch(job.env, "model", msgspec.json.encode(question).decode())
    if "error" in answer:
        raise ConfigError(answer["error"])
    if "conflict" in answer:
        raise Conflict(answer["conflict"])
    return model.library != "hf" or answer.get("reads_tokens", True)
