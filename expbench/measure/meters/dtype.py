"""The dtype that a step really computes in, which decides the peak FLOP/s that MFU uses."""

from collections import Counter
from contextlib import suppress
from typing import Any

import torch

from expbench.measure.meters.operators import operator_flops
from expbench.models.nested import tensors_in

DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_SLOWEST_FIRST = ("torch.float64", "fp32", "tf32", "fp16", "bf16", "float8")
_MIN_SHARE = 0.1


class DtypeCounter:
    """Adds up operators' FLOPs by the dtype that they compute in."""

    def __init__(self, device: torch.device, matmul_tf32: bool, cudnn_tf32: bool = False) -> None:
        self._device, self._matmul_tf32, self._cudnn_tf32 = device, matmul_tf32, cudnn_tf32
        self.flops, self.has_fp32_cudnn = Counter[str](), False

    def add(self, operator: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        name, flops = str(operator), None
        with suppress(Exception):  # an error on one rank would leave the others waiting
            flops = operator_flops(operator, args, kwargs, output)
        uses_cudnn = self._device.type == "cuda" and ("convolution" in name or "cudnn_rnn" in name)
        if not (flops or uses_cudnn):
            return
        dtypes = (tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point())
        if (dtype := next(dtypes, None)) is None:
            return
        is_fp32 = dtype == torch.float32
        self.has_fp32_cudnn |= uses_cudnn and is_fp32
        allows_tf32 = self._cudnn_tf32 if uses_cudnn else self._matmul_tf32
        is_tf32 = is_fp32 and allows_tf32 and self._device.type != "cpu"
        kind = "float8" if dtype.itemsize == 1 else DTYPE_NAMES.get(dtype, str(dtype))
        self.flops["tf32" if is_tf32 else kind] += flops or 0


def main_dtype(flops: Counter[str]) -> str | None:
    """The fastest dtype with a tenth of the FLOPs. With a slower one, MFU could pass 100%."""

    def speed(name: str) -> int:
        return _SLOWEST_FIRST.index(name) if name in _SLOWEST_FIRST else len(_SLOWEST_FIRST)

    used = [name for name, count in flops.items() if count > _MIN_SHARE * flops.total()]
    return max(used, key=speed, default=None)
