"""What one operator reads, writes and computes, from its arguments."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from expbench.formulas import FusedAttention, Matmul
from expbench.measure.meters.dtype import DTYPE_NAMES, main_dtype
from expbench.prediction.events import AttentionCall, MatmulCall, Segment

_LAUNCHES_NOTHING = re.compile(r"(new_)?empty|_unsafe_view|lift_fresh|wait_tensor|_wrap_tensor")
_READS_SHAPES = re.compile(r"(zeros|ones|full|randn?|randint)_like|new_|(fill|zero|bernoulli)_$")
_LOOKS_UP = ("embedding", "index_select", "index", "gather", "nll_loss_forward")
_SCATTERS = re.compile(r"(index_(add|put|copy)|scatter(_add)?)_$")
_TILE = 128


def launches_nothing(name: str) -> bool:
    return bool(_LAUNCHES_NOTHING.match(name))


def extent(tensor: Tensor) -> int:
    """The bytes that a kernel touches. An expanded tensor has fewer than its shape says."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()


def call_key(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
    """Equal for calls that differ only in their tensors' storages."""
    return operator, _described(args), tuple(kwargs), _described(list(kwargs.values()))


def call_hash(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    return 0 if is_random else hash(call_key(operator, args, kwargs))


def _described(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.storage_offset(), value.dtype, value.is_conj()
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return repr(value)  # unlike the values themselves, those of 1, 1.0 and True differ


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
    shaped: Matmul | FusedAttention, arguments: dict[str, Any], inputs: Sequence[Tensor], ring: int
) -> MatmulCall | AttentionCall:
    if isinstance(shaped, Matmul):
        is_added = any(name in arguments for name in ("mat1", "batch1"))  # the first is then a bias
        return MatmulCall(*shaped, _dtype_name(inputs[1] if is_added else inputs[0]))
    return AttentionCall(
        heads=shaped.heads,
        queries=shaped.queries,
        keys=shaped.keys,
        width=shaped.width,
        is_causal=bool(arguments.get("is_causal")),
        is_backward=shaped.is_backward,
        dtype=_dtype_name(arguments["query"]),
        key_value_bytes=extent(arguments["key"]) + extent(arguments["value"]),
        ring=ring,
    )


def matmul_of_size(flops: int, tensors: Sequence[Tensor]) -> MatmulCall:
    """Square matrices in whole tiles, for an operator of which only the FLOPs are known."""
    side = _TILE * max(1, round((flops / 2) ** (1 / 3) / _TILE))
    first = next((each for each in tensors if each.is_floating_point()), None)
    dtype = "fp32" if first is None else _dtype_name(first)
    return MatmulCall(flops / Matmul(1, side, side, side).flops, side, side, side, dtype)


def dtype_for_mfu(segments: Sequence[Segment]) -> str | None:
    """By the rule of a real run, since a model may turn autocast on or off itself."""
    flops = Counter[str]()
    for event in (event for segment in segments for event in segment.forward):
        if isinstance(work := getattr(event, "work", None), MatmulCall):
            flops[work.dtype] += round(work.flops)
    return main_dtype(flops)


def _dtype_name(tensor: Tensor) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    return "float8" if name.startswith("float8") else DTYPE_NAMES.get(tensor.dtype, name)
