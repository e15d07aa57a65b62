"""The tracer, against the same operators on real tensors."""

import subprocess
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from expbench.compat.weightless import FakeTensor
from expbench.models.deferred import DeferredTensors
from expbench.prediction.recording.segments import SegmentLog
from expbench.prediction.recording.tracer import Tracer
from support.paths import ROOT

pytestmark = [pytest.mark.floor, pytest.mark.latest]
LABELS = torch.tensor([[1, -100, 2], [-100, -100, 0]])
CALLS = {
    "strided": lambda x: x.transpose(0, 2) * 2,
    "slice": lambda x: x[1:, :, 1::2],
    "split": lambda x: x.split(3, dim=-1)[1],
    "unsafe_view": lambda x: x @ x[0].T,
    "tuple": lambda x: F.layer_norm(x, [4]),
    "integer_then_float": lambda x: x + (x.long() + 1) * (x.long() + 1.0),
    "conjugate": lambda x: torch.complex(x, x).conj().imag,
    "empty": lambda x: x[:0] + 1,
    "mask": lambda x: x[LABELS != -100],
    "mask_of_a_later_axis": lambda x: x[:, LABELS[0] > 0],
    "masked_select": lambda x: x.masked_select((LABELS > 0)[..., None]),
    "assignment": lambda x: x.clone().index_put_((LABELS > 0,), x.new_zeros(())),
}


def new_tracer():
    return Tracer(SegmentLog(), {}, 1)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_and_its_repetition_give_what_real_tensors_give(name):
    def outcome(x, context):
        with context:
            output = CALLS[name](x.requires_grad_())
            output.sum().backward()
        is_view = output.untyped_storage() is x.untyped_storage()
        layout = output.shape, output.stride(), output.storage_offset(), output.dtype
        return layout, is_view, x.grad.shape

    tracer, real = new_tracer(), outcome(torch.ones(2, 3, 4), nullcontext())
    for _ in range(2):
        with tracer.fake_mode:
            fake = torch.empty(2, 3, 4)
        assert outcome(fake, tracer) == real and isinstance(fake.grad, FakeTensor)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpointed_block_keeps_its_own_backward(use_reentrant):
    tracer, widths = new_tracer(), [2, 3, 5, 7]
    with tracer.fake_mode:
        model = nn.ModuleList(nn.Linear(*widths[n : n + 2], bias=False) for n in range(3))
        hidden = torch.empty(1, 2, requires_grad=True)
    tracer.log.watch(model, "012", "012")
    with tracer:
        tracer.log.begin("forward")
        for block in model:
            hidden = checkpoint(block, hidden, use_reentrant=use_reentrant)
        tracer.log.end_model()
        loss = hidden.sum()
        tracer.log.begin("backward")
        loss.backward()
    assert [each.flops for each in tracer.log.segments] == [6 * 2 * 3, 6 * 3 * 5, 6 * 5 * 7, 0]


def test_a_large_weight_is_never_allocated_and_other_tensors_have_their_values():
    with DeferredTensors(), DeferredTensors():  # as for a transformers model that is predicted
        weights = torch.zeros(2**20, 2**20), torch.randn((2**20, 2**20)) * 0.02
        weights = [nn.Parameter(each) for each in weights]
        used, kept = torch.ones(2**11, 2**11, dtype=torch.bool).tril(), torch.ones(2**22) / 4
    assert all(each.is_meta and each.shape == (2**20, 2**20) for each in weights)
    assert used.sum() == 2**10 * (2**11 + 1) and kept.sum() == 2**20


def test_recording_needs_no_other_package_than_torch(bare_python):
    modules = "accelerator, segments, tracer, watchers"
    code = f"from expbench.prediction.recording import {modules}"
    subprocess.run([bare_python, "-c", code], cwd=ROOT, check=True)
