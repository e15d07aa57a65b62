"""Models that are slow for one planted reason, and one that is not."""

import os
import time

import torch
from torch import nn


def _stack(batch_size, width, depth, rows=1):
    layers = (nn.Linear(width, width) for _ in range(depth))
    return nn.Sequential(*layers), torch.randn(batch_size, rows, width)


def healthy(batch_size):
    return _stack(batch_size, 256, 4, rows=512)


def _pausing(batch_size, ranks):
    model, inputs = _stack(batch_size, 256, 4, rows=64)
    seconds = 0.1 * (os.environ["RANK"] in ranks)
    model.register_forward_pre_hook(lambda *_: time.sleep(seconds))
    return model, inputs


def straggling(batch_size):
    return _pausing(batch_size, ["1"])


def stalling(batch_size):
    return _pausing(batch_size, ["0", "1"])


def wide(batch_size, rows=1):
    return _stack(batch_size, 512, 16, rows)


def chatty(batch_size):
    return _stack(batch_size, 16, 60)


class _Dawdling(nn.Linear):
    def forward(self, x):
        sum(range(20_000))
        return super().forward(x)


def dawdling(batch_size):
    return nn.Sequential(*(_Dawdling(4, 4) for _ in range(60))), torch.randn(batch_size, 4)
