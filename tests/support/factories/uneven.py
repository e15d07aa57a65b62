"""Blocks that look alike, and do different work by outside state or by chance."""

import random
from itertools import count

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, DEPTH = 32, 16
POSITIONS = {}


class Block(nn.Module):
    def __init__(self, index, kind, calls):
        super().__init__()
        self.layer_idx, self.kind, self.calls = index, kind, calls
        self.linear = nn.Linear(WIDTH, WIDTH, bias=False)
        self.register_buffer("position", torch.tensor(index))
        self.rng = np.random.default_rng() if kind == "generator" else None
        POSITIONS[id(self)] = index

    def runs(self):
        return {
            "always": lambda: True,
            "getattr": lambda: getattr(self, "layer_idx", 0) % 4 == 0,
            "buffer": lambda: self.position % 4 == 0,
            "counter": lambda: next(self.calls) % 4 == 0,
            "table": lambda: POSITIONS[id(self)] % 4 == 0,
            "torch": lambda: torch.rand(()) < 0.25,
            "checkpointed": lambda: torch.rand(()) < 0.25,
            "bernoulli": lambda: torch.bernoulli(torch.tensor(0.25)),
            "randint": lambda: torch.randint(4, (1,)).tolist() == [3],
            "python": lambda: random.random() > 0.75,
            "never_drops": lambda: torch.rand(()) >= 0,
            "numpy": lambda: np.random.rand() < 0.25,
            "generator": lambda: self.rng.random() < 0.25,
        }[self.kind]()

    def maybe(self, x):
        return self.linear(x).relu() if self.runs() else x

    def forward(self, x):
        if self.kind == "checkpointed":
            return checkpoint(self.maybe, x, use_reentrant=False)
        return self.maybe(x)


class Recycling(nn.Linear):
    def forward(self, x):
        for _ in range(random.randint(0, 4)):
            x = super().forward(x)
        return super().forward(x)


def stack(batch_size, kind):
    calls = count()
    model = nn.Sequential(*(Block(index, kind, calls) for index in range(DEPTH)))
    return model, torch.randn(batch_size, WIDTH, requires_grad=True)


def recycling(batch_size):
    return Recycling(WIDTH, WIDTH, bias=False), torch.randn(batch_size, WIDTH, requires_grad=True)


class OwnAutocast(nn.Linear):
    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16, enabled=self.casts):
            return super().forward(x).float().square().mean()


def own_autocast(batch_size, casts):
    model = OwnAutocast(8192, 8192, bias=False)
    model.casts = casts
    return model, torch.randn(batch_size, 8192, requires_grad=True)
