"""Giving a model its memory and weights, after it has been sharded if it was built on meta."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from expbench.models.workload import Workload, WorkloadError
from expbench.parallel.parameters import call_with, local_part

_UNSET_BYTE = 0xA5  # integers and booleans have no NaN


def materialize(workload: Workload, device: torch.device, seed: int) -> None:
    model = workload.module
    if empty := _allocate(model, device):
        _initialise(workload, seed)
        _check_filled(model, empty)


def materialize_parts(
    workload: Workload,
    parts: Sequence[nn.Module],
    first_name: Mapping[str, str],
    device: torch.device,
    seed: int,
) -> None:
    """Fills only the parts of a model that this rank runs, which keep the model's own names.

    The model's initialisation needs the whole model, so that runs with the parts' tensors lent to
    it, and passes over those that are still on meta.
    """
    empty = [_allocate(part, device) for part in parts]
    if not any(empty):
        return
    copies: dict[str, list[Tensor]] = defaultdict(list)
    for name, tensor in chain.from_iterable(map(_named_tensors, parts)):
        copies[first_name.get(name, name)].append(tensor)
    lent = {
        name: held[0]
        for name, _ in _named_tensors(workload.module)
        if (held := copies.get(first_name.get(name, name)))
    }
    call_with(workload.module, lent, lambda: _initialise(workload, seed))
    for first, *others in copies.values():
        for other in others:
            local_part(other).copy_(local_part(first))
    for part, names in zip(parts, empty, strict=True):
        _check_filled(part, names)


def _allocate(model: nn.Module, device: torch.device) -> list[str]:
    """Moves the model to the device, and returns the names of the tensors that hold nothing yet."""
    empty = {name: tensor for name, tensor in _named_tensors(model) if tensor.is_meta}
    for tensor in empty.values():
        if tensor.is_meta:  # unless it is tied to one before it
            filled = torch.empty_like(tensor, device=device)
            _mark_unset(local_part(filled))
            if isinstance(tensor, nn.Parameter):
                filled = nn.Parameter(filled, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, filled)  # in place, so that tied weights stay tied
    model.to(device)
    return list(empty)


def _initialise(workload: Workload, seed: int) -> None:
    with torch.no_grad(), _ShardBlindRandomness(seed):
        (workload.init_weights or _reset_parameters)(workload.module)


def _check_filled(model: nn.Module, names: Sequence[str]) -> None:
    for name, tensor in _named_tensors(model):
        if name in names and _is_unset(local_part(tensor)):
            raise WorkloadError(
                f"{name} was built on the meta device and never initialised: fill it in "
                "Workload.init_weights, or in its module's reset_parameters."
            )


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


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
