"""Counting a step's floating-point operations, on a weightless copy of the plain model.

As is usual for MFU, this counts matrix products, convolutions and attention (in full, causal or
not), and not the optimizer or recomputation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count

from expbench.engine.skeleton import Forward


@dataclass(frozen=True)
class Count:
    flops: int  # of one microbatch
    uses_attention: bool


def count_flops(_: nn.Module, forward: Forward, with_backward: bool) -> Count:
    spy = _AttentionSpy()
    counter = FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten.convolution_backward: _convolution_backward}
    )
    # The counter has no formulas for fused attention and RNNs; unfused, they are matrix products.
    with (
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        torch.backends.cudnn.flags(enabled=False),
        counter,
    ):
        with spy:
            loss = forward()
        if with_backward:
            formulas = counter.flop_registry
            formulas.update({op: _unless_recomputed(formula) for op, formula in formulas.items()})
            loss.backward()
    return Count(counter.get_total_flops(), spy.seen)


def _unless_recomputed(formula: Callable[..., int]) -> Callable[..., int]:
    """Within backward, autograd is on only while a checkpointed forward runs again."""
    return lambda *args, **kwargs: 0 if torch.is_grad_enabled() else formula(*args, **kwargs)


def _convolution_backward(
    output: list[int], inputs: list[int], weight: list[int], *options: Any, **_: Any
) -> int:
    """Each gradient costs one forward. torch's formula overlooks groups in the weight's."""
    transposed, wanted = options[4], options[-1]
    return conv_flop_count(inputs, weight, output, transposed) * sum(wanted[:2])


class _AttentionSpy(TorchFunctionMode):
    seen = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.seen |= func in (F.scaled_dot_product_attention, F.multi_head_attention_forward)
        return func(*args, **kwargs or {})
