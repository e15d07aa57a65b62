"""Autocast that names CUDA, in a model that is predicted for a GPU."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from expbench.compat.autocast import cuda_autocast_on_cpu
from expbench.prediction.recording.accelerator import gpu_kernels

pytestmark = [
    pytest.mark.floor,
    pytest.mark.latest,
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def matmul_dtype():
    return (torch.ones(2, 2) @ torch.ones(2, 2)).dtype


@pytest.mark.parametrize(
    ("context", "dtype"),
    [
        (lambda: torch.autocast("cuda"), FP16),
        (lambda: torch.autocast("cpu"), FP16),  # as `x.device.type` names it
        (lambda: torch.autocast("cuda", BF16), BF16),
        (lambda: torch.autocast(device_type="cuda", dtype=FP32), FP32),
        (lambda: torch.cuda.amp.autocast(), FP16),
        (lambda: torch.cuda.amp.autocast(dtype=BF16), BF16),
    ],
)
def test_it_is_enabled_and_disabled_as_on_a_gpu(context, dtype):
    with gpu_kernels("auto"):
        with context():
            assert matmul_dtype() == torch.get_autocast_dtype("cuda") == dtype
            assert torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda")
            with torch.autocast("cuda", enabled=False):
                assert matmul_dtype() == FP32 and not torch.is_autocast_enabled()
            assert matmul_dtype() == dtype
        assert matmul_dtype() == FP32
    assert torch.get_autocast_dtype("cpu") == BF16


@pytest.mark.parametrize(("cast_inputs", "dtype"), [(None, BF16), (FP32, FP32)])
def test_a_custom_function_runs_both_passes_in_its_own_dtype(cast_inputs, dtype):
    seen = []

    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=cast_inputs)
        def forward(ctx, x):
            seen.extend([x.dtype, matmul_dtype()])
            return x @ x

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, gradient):
            seen.append(matmul_dtype())
            return gradient

    with gpu_kernels("auto"):
        with torch.autocast("cuda", BF16):
            output = Square.apply(torch.ones(2, 2, dtype=BF16, requires_grad=True))
        output.sum().backward()
    assert seen == [dtype] * 3


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_recomputes_in_the_same_dtype(use_reentrant):
    layer, seen = nn.Linear(2, 2), []
    layer.register_forward_pre_hook(lambda *_: seen.append(torch.get_autocast_dtype("cuda")))
    layer.register_forward_pre_hook(lambda *_: seen.append(torch.is_autocast_enabled()))
    with gpu_kernels("auto"):
        with torch.autocast("cuda", BF16):
            inputs = torch.ones(2, requires_grad=True)
            output = checkpoint(layer, inputs, use_reentrant=use_reentrant)
        output.sum().backward()
    assert seen == [BF16, True] * 2


def test_a_decorator_that_was_made_while_the_model_was_built_is_as_it_was_asked_to_be():
    with cuda_autocast_on_cpu():
        enabled = torch.autocast("cuda")(matmul_dtype)
        disabled = torch.autocast("cuda", BF16, enabled=False)(matmul_dtype)
    with cuda_autocast_on_cpu(on_guess=pytest.fail), torch.autocast("cpu", BF16):
        assert (enabled(), disabled()) == (FP16, FP32)


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_an_earlier_decorator_is_judged_by_its_dtype_and_reported():
    enabled = torch.autocast("cuda", BF16)(matmul_dtype)
    disabled = torch.autocast("cuda", enabled=False)(matmul_dtype)
    guesses = []
    with cuda_autocast_on_cpu(lambda: guesses.append(1)), torch.autocast("cpu", FP16):
        assert (enabled(), disabled()) == (BF16, FP32)
    assert len(guesses) == (0 if torch.cuda.is_available() else 2)
