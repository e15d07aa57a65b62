"""Models whose memory is mostly of one kind."""

import os
import resource

import psutil
import torch
from torch import nn

from expbench import Workload


def _stack(*after):
    blocks = [nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)) for _ in range(8)]
    return nn.Sequential(nn.Sequential(*blocks), nn.Flatten(), *after)


def _sequences(size, generator):
    return torch.randn(size, 2048, 8, generator=generator), None


def batch_norm(batch_size):
    return Workload(_stack(nn.BatchNorm1d(2048 * 8)), _sequences)


def contrastive(batch_size):
    """It does not say that its loss compares samples."""

    def loss(output, _):
        return (output @ output.T).logsumexp(1).mean() * len(output)

    return Workload(_stack(), _sequences, loss)


def wide(batch_size):
    layers = nn.Sequential(*(nn.Linear(4096, 4096, device="meta") for _ in range(16)))
    return Workload(layers, lambda size, generator: (torch.zeros(size, 4096), None))


def capped(batch_size):
    """Its rank has 150 MiB left. A batch of 32 takes twice that."""
    torch.optim.AdamW(nn.Linear(1, 1).parameters()).step()  # which imports a lot
    if "RANK" in os.environ:
        limit = psutil.Process().memory_info().data + 150 * 2**20
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    return Workload(_stack(), _sequences)
