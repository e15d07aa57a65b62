"""What the language models share: random tokens and their loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from expbench.models.workload import MakeBatch


def random_tokens(vocab_size: int, size: int, length: int, generator: torch.Generator) -> Tensor:
    return torch.randint(vocab_size, (size, length), generator=generator)


def next_token_batches(vocab_size: int, length: int) -> MakeBatch:
    def batch(size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        tokens = random_tokens(vocab_size, size, length + 1, generator)
        return tokens[:, :-1], tokens[:, 1:]

    return batch


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
