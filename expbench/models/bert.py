"""transformers' BERT, trained to predict a token at every position."""

from typing import Any

import torch
from torch import Tensor
from transformers import BertConfig, BertForMaskedLM

from expbench.config.schema import Job
from expbench.models.huggingface import init_weights, parameters_on_meta
from expbench.models.language import random_tokens, token_loss
from expbench.models.workload import Workload


def build(job: Job) -> Workload:
    config = BertConfig(**job.model.args)
    with parameters_on_meta():
        model = BertForMaskedLM(config)

    def batch(size: int, generator: torch.Generator) -> tuple[dict[str, Tensor], Tensor]:
        tokens, labels = (
            random_tokens(config.vocab_size, size, job.seq_len, generator) for _ in range(2)
        )
        return {"input_ids": tokens}, labels

    def loss(output: Any, labels: Tensor) -> Tensor:
        return token_loss(output.logits, labels)

    return Workload(model, batch, loss, init_weights, tokens_per_sample=job.seq_len)
