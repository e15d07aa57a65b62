"""What the language models share: random tokens and their loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORE_INDEX = -100  # a label that cross_entropy leaves out


def next_token_batch(
    size: int, generator: torch.Generator, vocab_size: int, length: int
) -> tuple[Tensor, Tensor]:
    tokens = torch.randint(vocab_size, (size, length + 1), generator=generator)
    return tokens[:, :-1], tokens[:, 1:]


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
