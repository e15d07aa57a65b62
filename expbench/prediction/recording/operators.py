"""What one operator reads, writes and computes, from its arguments."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from expbench.prediction.events import Attention, Product

_DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_LAUNCHES_NOTHING = re.compile(r"(new_)?empty|_unsafe_view|lift_fresh|wait_tensor|_wrap_tensor")
_READS_SHAPES = re.compile(r"(zeros|ones|full|randn?|randint)_like|new_|(fill|zero|bernoulli)_$")
_LOOKS_UP = ("embedding", "index_select", "index", "gather", "nll_loss_forward")
_SCATTERS = re.compile(r"(index_(add|put|copy)|scatter(_add)?)_$")
_ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn)_attention")
_OPERANDS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "_scaled_mm": ("self", "mat2"),
    "_grouped_mm": ("self", "mat2"),
    "grouped_mm": ("left", "right"),
    "grouped_mm_fallback": ("input", "weight"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}


def launches_nothing(name: str) -> bool:
    return bool(_LAUNCHES_NOTHING.match(name))


def extent(tensor: Tensor) -> int:
    """The bytes that a kernel touches. An expanded tensor has fewer than its shape says."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()


def call_hash(operator: Any, arguments: Sequence[Any]) -> int:
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return 0
    layouts = (
        (x.shape, x.stride(), x.storage_offset()) if isinstance(x, Tensor) else repr(x)
        for x in arguments
    )
    return hash((str(operator), *layouts))


def traffic(
    name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> tuple[list[int], list[int]]:
    """The bytes that are read from each input, and written to each output."""
    read, written = list(map(extent, inputs)), list(map(extent, outputs))
    if _READS_SHAPES.match(name):
        read = [0] * len(read)
    elif name in _LOOKS_UP:
        read[0] = min(read[0], written[0] if name != "nll_loss_forward" else read[1])
    elif _SCATTERS.match(name):
        read[0] = written[0] = min(written[0], max(read[1:], default=0))
    elif name == "copy_":
        read[0] = 0
    elif name == "nll_loss_backward":
        read[1] = 0
    return read, written


def work_of(
    name: str, arguments: dict[str, Any], output: Any, ring: int
) -> Product | Attention | None:
    if name in _OPERANDS:
        left, right = (arguments[operand] for operand in _OPERANDS[name])
        return _product(left, right, output)
    if name in ("convolution", "convolution_backward"):
        return _convolution(arguments, arguments.get("grad_output", output))
    if _ATTENTION.match(name):
        query, key, value = (arguments[operand] for operand in ("query", "key", "value"))
        return Attention(
            heads=math.prod(query.shape[:-2]),
            queries=query.shape[-2],
            keys=key.shape[-2],
            width=(query.shape[-1] + value.shape[-1]) / 2,
            is_causal=bool(arguments.get("is_causal")),
            is_backward=name.endswith("backward"),
            dtype=_dtype_name(query),
            key_value_bytes=extent(key) + extent(value),
            ring=ring,
        )
    return None


def model_flops(work: Product | Attention) -> float:
    """As the FLOPs meter counts: causal attention in full, and its backward as two forwards."""
    if isinstance(work, Product):
        return work.flops
    pairs = work.heads * work.queries * work.keys * work.ring
    return (8 if work.is_backward else 4) * pairs * work.width


def _product(left: Tensor, right: Tensor, output: Tensor) -> Product:
    """A grouped product is taken to have groups of equal size."""
    rows, depth, columns = *left.shape[-2:], right.shape[-1]
    batch = next((len(each) for each in (left, right, output) if each.ndim == 3), 1)
    if left.ndim == 3:
        return Product(batch, rows, columns, depth, _dtype_name(left))
    if right.ndim == 3:
        return Product(batch, rows / batch, columns, depth, _dtype_name(left))
    return Product(batch, rows, columns, depth / batch, _dtype_name(left))


def _convolution(arguments: dict[str, Any], output: Tensor) -> Product:
    """As an implicit matrix product. Backward has one for each gradient."""
    weight, groups = arguments["weight"], arguments["groups"]
    positions = arguments["input"] if arguments["transposed"] else output
    products = sum(arguments.get("output_mask", [True])[:2])
    rows = positions.numel() / positions.shape[1]
    depth = math.prod(weight.shape[1:])
    return Product(products * groups, rows, len(weight) / groups, depth, _dtype_name(weight))


def _dtype_name(tensor: Tensor) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    return "float8" if name.startswith("float8") else _DTYPES.get(tensor.dtype, name)
