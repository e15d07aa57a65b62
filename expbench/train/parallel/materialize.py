"""Allocating and initializing a model's weights. A model built on meta is sharded first."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from expbench.compat.dispatch import TorchDispatchMode
from expbench.compat.modules import reset_method
from expbench.models.workload import Workload, WorkloadError
from expbench.train.parallel.dtypes import at_least_fp32
from expbench.train.parallel.parameters import call_with, local_part

_UNSET_BYTE = 0xA5  # integers and booleans have no NaN


def materialize(workload: Workload, device: torch.device, seed: int, offload: bool = False) -> None:
    """With `offload`, the parameters stay in the host's memory."""
    model = workload.module
    if empty := _allocate(model, device, offload):
        _initialize(workload, seed)
        _check_initialized(model, empty)


def materialize_parts(
    workload: Workload,
    parts: Sequence[nn.Module],
    first_name: Mapping[str, str],
    device: torch.device,
    seed: int,
    offload: bool = False,
) -> None:
    """Initializes only the pipeline stages that this rank runs. They use the model's own names.

    The model's init function needs the full model, so it runs with the stages' tensors swapped in,
    and skips the tensors that are still on meta.
    """
    empty = [_allocate(part, device, offload) for part in parts]
    if not any(empty):
        return
    copies: dict[str, list[Tensor]] = defaultdict(list)
    for name, tensor in chain.from_iterable(map(_named_tensors, parts)):
        copies[first_name.get(name, name)].append(tensor)
    substitutes = {
        name: tensors[0]
        for name, _ in _named_tensors(workload.module)
        if (tensors := copies.get(first_name.get(name, name)))
    }
    call_with(workload.module, substitutes, lambda: _initialize(workload, seed))
    for first, *others in copies.values():
        for other in others:
            local_part(other).copy_(local_part(first))
    for part, names in zip(parts, empty, strict=True):
        _check_initialized(part, names)


def allocate_meta_tensors(tensors: Iterable[Tensor], device: torch.device | str) -> None:
    """In place, so that tied weights stay tied."""
    for tensor in tensors:
        if tensor.is_meta:
            empty = torch.empty_like(tensor, device=device)
            if isinstance(tensor, nn.Parameter):
                empty = nn.Parameter(empty, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, empty)


def move_buffers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def reset_parameters(model: nn.Module) -> None:
    for module in reversed(list(model.modules())):  # a parent may override its children
        if reset := reset_method(module):
            reset()


def _allocate(model: nn.Module, device: torch.device, offload: bool) -> list[str]:
    """Moves the model to the device, and returns the names of its uninitialized tensors."""
    empty = {name: tensor for name, tensor in _named_tensors(model) if tensor.is_meta}
    allocate_meta_tensors(model.parameters(), "cpu" if offload else device)
    allocate_meta_tensors(model.buffers(), device)
    for tensor in empty.values():
        _mark_unset(local_part(tensor))
    if offload:
        move_buffers(model, device)
    else:
        model.to(device)
    return list(empty)


def _initialize(workload: Workload, seed: int) -> None:
    init_weights = workload.init_weights or reset_parameters
    with torch.no_grad(), ShardInvariantInit(seed):
        init_weights(workload.module)


def _check_initialized(model: nn.Module, names: Sequence[str]) -> None:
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


class ShardInvariantInit(TorchDispatchMode):
    """Makes random initialization give the same weights however the model is sharded.

    Otherwise, CPU ranks with the same seed would all draw the same shard. Here each tensor is drawn
    in full, in fp32, from its own seed, and the rank keeps its shard. Only one full tensor exists
    at a time.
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
        # An offloaded shard is drawn where it would be without offloading.
        device = target.device_mesh.device_type if isinstance(target, DTensor) else target.device
        generator = kwargs.get("generator") or torch.Generator(device).manual_seed(seed)
        dtype = at_least_fp32(target.dtype)
        full = torch.empty(target.shape, dtype=dtype, device=device)
        func(full, *options, generator=generator)
        if isinstance(target, DTensor):
            mesh, placements = target.device_mesh, target.placements
            full = distribute_tensor(full, mesh, placements, src_data_rank=None)
        return target.copy_(full)
