"""A factory whose activations are too large, and whose BatchNorm rules out microbatches."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(channels, 4 * channels, 1),
            nn.BatchNorm2d(4 * channels),
            nn.GELU(),
            nn.Conv2d(4 * channels, channels, 1),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.layers(x)


def build(batch_size: int) -> tuple[nn.Module, torch.Tensor]:
    return nn.Sequential(*(Block(16) for _ in range(16))), torch.randn(batch_size, 16, 64, 64)
