"""A transformers model as a workload, for each task that it can be trained on."""

from typing import Any

import torch
from torch import Tensor

from expbench.config.schema import Job
from expbench.models.hf_plans import tp_plan
from expbench.models.huggingface import init_weights
from expbench.models.language import random_tokens, token_loss
from expbench.models.vision import class_loss, labelled_images
from expbench.models.workload import MakeBatch, Workload

Tokens = tuple[dict[str, Tensor], Tensor]


def masked_lm(model: Any, job: Job) -> Workload:
    """With a label at every position."""

    def batch(size: int, generator: torch.Generator) -> Tokens:
        tokens, labels = (_tokens(model, size, job.seq_len, generator) for _ in range(2))
        return {"input_ids": tokens}, labels

    return _language(model, batch, job)


def causal_lm(model: Any, job: Job) -> Workload:
    def batch(size: int, generator: torch.Generator) -> Tokens:
        tokens = _tokens(model, size, job.seq_len + 1, generator)
        return {"input_ids": tokens[:, :-1]}, tokens[:, 1:]

    return _language(model, batch, job)


def seq2seq_lm(model: Any, job: Job) -> Workload:
    def batch(size: int, generator: torch.Generator) -> Tokens:
        source = _tokens(model, size, job.seq_len, generator)
        target = _tokens(model, size, job.seq_len + 1, generator)
        return {"input_ids": source, "decoder_input_ids": target[:, :-1]}, target[:, 1:]

    return _language(model, batch, job, sequences=2)


def question_answering(model: Any, job: Job) -> Workload:
    def batch(size: int, generator: torch.Generator) -> Tokens:
        spans = torch.randint(job.seq_len, (size, 2), generator=generator).sort().values
        return {"input_ids": _tokens(model, size, job.seq_len, generator)}, spans

    def loss(output: Any, spans: Tensor) -> Tensor:
        start = class_loss(output.start_logits, spans[:, 0])
        return (start + class_loss(output.end_logits, spans[:, 1])) / 2

    workload = _language(model, batch, job)
    workload.loss = loss
    return workload


def image_classification(model: Any, job: Job, image_size: int | list[int]) -> Workload:
    sides = [image_size] * 2 if isinstance(image_size, int) else image_size
    batch = labelled_images([getattr(model.config, "num_channels", 3), *sides], model.num_labels)

    def loss(output: Any, labels: Tensor) -> Tensor:
        return class_loss(output.logits, labels)

    return Workload(model, batch, loss, init_weights, tp_plan=tp_plan(model, job))


def _language(model: Any, batch: MakeBatch, job: Job, sequences: int = 1) -> Workload:
    for module in model.modules():  # a key-value cache is for generating; T5 has three configs
        if hasattr(getattr(module, "config", None), "use_cache"):
            module.config.use_cache = False

    def loss(output: Any, labels: Tensor) -> Tensor:
        return token_loss(output.logits, labels)

    plan, tokens = tp_plan(model, job), sequences * job.seq_len
    return Workload(model, batch, loss, init_weights, tp_plan=plan, tokens_per_sample=tokens)


def _tokens(model: Any, size: int, length: int, generator: torch.Generator) -> Tensor:
    return random_tokens(model.config.get_text_config().vocab_size, size, length, generator)
