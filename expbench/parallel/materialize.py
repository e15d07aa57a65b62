"""Giving a model its memory and weights, after it has been sharded if it was built on meta."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from expbench.models.workload import WorkloadError

_UNSET_BYTE = 0xA5  # integers and booleans have no NaN


def materialize(
    model: nn.Module,
    init_weights: Callable[[nn.Module], object] | None,
    device: torch.device,
    seed: int,
) -> None:
    named = chain(model.named_parameters(), model.named_buffers())
    empty = {name: tensor for name, tensor in named if tensor.is_meta}
    for tensor in empty.values():
        filled = torch.empty_like(tensor, device=device)
        _mark_unset(local_part(filled))
        if isinstance(tensor, nn.Parameter):
            filled = nn.Parameter(filled, tensor.requires_grad)
        torch.utils.swap_tensors(tensor, filled)  # in place, so that tied weights stay tied
    model.to(device)
    if not empty:
        return

    with torch.no_grad(), _ShardBlindRandomness(seed):
        (init_weights or _reset_parameters)(model)
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if name in empty and _is_unset(local_part(tensor)):
            raise WorkloadError(
                f"{name} was built on the meta device and never initialised: fill it in "
                "Workload.init_weights, or in its module's reset_parameters."
            )


def local_part(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def _mark_unset(tensor: Tensor) -> None:
    if tensor.is_floating_point() or tensor.is_complex():
        tensor.fill_(torch.nan)
    else:
        tensor.view(-1).view(torch.uint8).fill_(_UNSET_BYTE)


def _is_unset(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool(tensor.reshape(-1).view(torch.uint8).eq(_UNSET_BYTE).all())


def _reset_parameters(model: nn.Module) -> None:
    for module in reversed(list(model.modules())):  # a parent may overrule its children
        for name in ("reset_parameters", "_reset_parameters"):  # MultiheadAttention has the latter
            if callable(reset := getattr(module, name, None)):
                reset()
                break


class _ShardBlindRandomness(TorchDispatchMode):
    """Makes random fills give the same weights however the model is sharded.

    Left alone, CPU ranks with one seed would all draw the same shard. Here each fill is drawn
    whole, in fp32, from a seed of its own, and a rank keeps its part: one tensor at a time.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seeds = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default):
            return func(*args, **kwargs)

        target, *options = args
        seed = int(torch.randint(2**31, (), generator=self._seeds))
        if target.is_meta:
            return target
        generator = kwargs.get("generator") or torch.Generator(target.device).manual_seed(seed)
        dtype = torch.promote_types(target.dtype, torch.float32)
        whole = torch.empty(target.shape, dtype=dtype, device=target.device)
        func(whole, *options, generator=generator)
        if isinstance(target, DTensor):
            mesh, placements = target.device_mesh, target.placements
            whole = distribute_tensor(whole, mesh, placements, src_data_rank=None)
        return target.copy_(whole)
