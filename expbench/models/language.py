"""What the language models share: random tokens and their loss."""

import torch
import torch.nn.functional as F
from torch import Tensor


def random_tokens(vocab_size: int, size: int, length: int, generator: torch.Generator) -> Tensor:
    return torch.randint(vocab_size, (size, length), generator=generator)


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
