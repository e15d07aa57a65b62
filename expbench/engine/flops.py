"""Counting a step's floating-point operations, on a weightless copy of the plain model.

As is usual for MFU, this counts matrix products, convolutions and attention (in full, causal or
not), and not the optimizer or recomputation.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count

from expbench.engine.build import placed_batches
from expbench.engine.step import TrainStep
from expbench.models.nested import map_tensors
from expbench.models.workload import call


@dataclass(frozen=True)
class Count:
    flops: int  # of one data-parallel rank's batch
    uses_attention: bool


class FlopCounter:
    def __init__(self, model: nn.Module) -> None:
        """Made before the model is compiled or sharded; counts after the timed steps."""
        self._skeleton: nn.Module | Exception
        try:
            self._skeleton = _copy(
                model, lambda p: torch.empty_like(p, device="meta"), Tensor.detach
            )
        except Exception as error:  # a user's model may hold anything, such as a lock
            self._skeleton = error

    def count(self, step: TrainStep, device: torch.device) -> Count:
        if isinstance(self._skeleton, Exception):
            raise self._skeleton
        try:
            return _count(self._skeleton, step, torch.device("meta"))
        except Exception:  # control flow that reads values needs a copy that has some
            return _count(self._skeleton, step, device)


def _count(skeleton: nn.Module, step: TrainStep, device: torch.device) -> Count:
    def move(tensor: Tensor) -> Tensor:
        if tensor.is_meta and device.type != "meta":
            blank = torch.zeros_like(tensor, device=device)
            return blank.uniform_(0, 0.02) if blank.is_floating_point() else blank
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    model = _copy(skeleton, move, move)
    batch = placed_batches(step.workload, step.job, 0, torch.device("cpu"))[0]
    inputs, targets = map_tensors(move, batch)
    spy = _AttentionSpy()
    counter = FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten.convolution_backward: _convolution_backward}
    )
    # The counter has no formulas for fused attention and RNNs; unfused, they are matrix products.
    with (
        torch.compiler.set_stance("force_eager"),
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        torch.backends.cudnn.flags(enabled=False),
        counter,
    ):
        with spy:
            loss = step.workload.loss_of(call(model, inputs), targets)
        if step.job.train.mode != "forward":
            formulas = counter.flop_registry
            formulas.update({op: _unless_recomputed(formula) for op, formula in formulas.items()})
            loss.backward()
    return Count(counter.get_total_flops() * len(step.microbatches), spy.seen)


def _unless_recomputed(formula: Callable[..., int]) -> Callable[..., int]:
    """Within backward, autograd is on only while a checkpointed forward runs again."""
    return lambda *args, **kwargs: 0 if torch.is_grad_enabled() else formula(*args, **kwargs)


def _convolution_backward(
    output: list[int], inputs: list[int], weight: list[int], *options: Any, **_: Any
) -> int:
    """Each gradient costs one forward. torch's formula overlooks groups in the weight's."""
    transposed, wanted = options[4], options[-1]
    return conv_flop_count(inputs, weight, output, transposed) * sum(wanted[:2])


def _copy(
    model: nn.Module, parameter: Callable[[Tensor], Tensor], buffer: Callable[[Tensor], Tensor]
) -> nn.Module:
    stand_ins: dict[int, Any] = {id(tensor): buffer(tensor) for tensor in model.buffers()}
    for tensor in model.parameters():
        stand_ins[id(tensor)] = nn.Parameter(parameter(tensor), tensor.requires_grad)
    return copy.deepcopy(model, stand_ins)


class _AttentionSpy(TorchFunctionMode):
    seen = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.seen |= func in (F.scaled_dot_product_attention, F.multi_head_attention_forward)
        return func(*args, **kwargs or {})
