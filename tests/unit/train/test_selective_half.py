"""Checkpointing that saves every second matmul, against torch's own count of FLOPs."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from expbench.train.parallel.checkpointing import apply_checkpointing

ROWS, WIDTHS = 4, (8, 16, 32, 64, 128)


def model():
    torch.manual_seed(0)
    layers = [x for n in range(4) for x in (nn.Linear(*WIDTHS[n : n + 2]), nn.Tanh())]
    return nn.Sequential(nn.Sequential(*layers))


def flops_of_two_steps(module):
    with FlopCounterMode(display=False) as counter:
        for _ in range(2):
            module(torch.ones(ROWS, WIDTHS[0])).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize(("every", "repeated"), [(1, 0), (2, 16 * 32 + 64 * 128)])
def test_the_second_and_fourth_matmuls_are_repeated_and_gradients_stay_the_same(every, repeated):
    plain = model()
    saving = copy.deepcopy(plain)
    apply_checkpointing(saving, ["0"], every)
    assert flops_of_two_steps(saving) - flops_of_two_steps(plain) == 2 * 2 * ROWS * repeated
    for ours, theirs in zip(saving.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)
