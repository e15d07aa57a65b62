"""Autocast that names CUDA, in a model that is predicted for a GPU."""

import pytest
import torch
import torch.nn.functional as F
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


def dtypes_under_autocast(function, device):
    """Of its result for a bf16 image, and of the tensors of that size that it saves."""
    image, saved = torch.ones(2, 4, 6, 6, dtype=BF16, device=device, requires_grad=True), set()

    def note(tensor):
        if tensor.is_floating_point() and tensor.numel() >= image.numel():
            saved.add(tensor.dtype)

    with torch.autocast("cuda", BF16), torch.autograd.graph.saved_tensors_hooks(note, print):
        return function(image).dtype, saved


CUDAS_RULES = {
    "cross_entropy": (
        lambda x: F.cross_entropy(x.view(48, 6), x.new_zeros(48, dtype=torch.int64)),
        (FP32, {BF16, FP32}),
    ),
    "softmax": (lambda x: x.softmax(1), (FP32, {FP32})),
    "layer_norm": (lambda x: F.layer_norm(x, [6]), (FP32, {FP32})),
    "sum": (lambda x: x.sum(1), (FP32, set())),
    "sum_in_bf16": (lambda x: x.sum(dtype=BF16), (BF16, set())),
    "cumsum": (lambda x: x.cumsum(1), (FP32, set())),
    "normalize": (F.normalize, (FP32, {BF16, FP32})),
    "log1p": (torch.log1p, (FP32, {FP32})),
    "nearest": (lambda x: F.interpolate(x, scale_factor=2), (FP32, set())),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), (FP32, set())),
    "reflect": (lambda x: F.pad(x, (1, 1, 1, 1), mode="reflect"), (BF16, {BF16})),
    "max_pool3d": (lambda x: F.max_pool3d(x, 2), (BF16, {BF16})),
}


@pytest.mark.parametrize("name", CUDAS_RULES)
def test_operators_follow_cudas_rules(name):
    function, expected = CUDAS_RULES[name]
    with gpu_kernels("auto"):
        assert dtypes_under_autocast(function, "cpu") == expected


@pytest.mark.gpu
def test_those_are_cudas_rules():
    found = {name: dtypes_under_autocast(f, "cuda") for name, (f, _) in CUDAS_RULES.items()}
    assert found == {name: expected for name, (_, expected) in CUDAS_RULES.items()}
