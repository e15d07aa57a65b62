"""Measuring what each piece of a model costs, one piece in memory at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.func import functional_call

from expbench.models.batches import Batch
from expbench.models.nested import tensors_in
from expbench.parallel.mesh import Mesh, pass_on, synchronize
from expbench.parallel.pipeline.trace import Trace, buffer_copies, compute_type

_TRIALS = 4  # the fastest counts, so the first is a warm-up


@dataclass(frozen=True)
class Costs:
    """By piece, for one microbatch; the same on every rank."""

    forward_ms: list[float]
    backward_ms: list[float]
    received_bytes: list[int]  # if a stage started there
    transfer_ms: list[float]  # of those bytes, one way


def measure_costs(trace: Trace, batch: Batch, mesh: Mesh, dtype: torch.dtype | None) -> Costs:
    rows, sizes = [], []
    received: list[Tensor] = []
    for number in range(len(trace.pieces)):
        sizes.append(sum(tensor.nbytes for tensor in received))
        inputs = [*received, *(tensor.clone() for tensor in tensors_in(batch))]
        times, received = _time_piece(trace.stage(number, number + 1), inputs, mesh.device, dtype)
        rows.append(times)
    links = {size: _time_transfer(size, mesh) for size in sorted(set(sizes) - {0})}
    table = [[*row, links.get(size, 0.0)] for row, size in zip(rows, sizes, strict=True)]
    total = torch.tensor(table, device=mesh.device)
    dist.all_reduce(total)
    forward, backward, transfer = (total / dist.get_world_size()).T.tolist()
    return Costs(forward, backward, sizes, transfer)


def _time_piece(
    piece: torch.nn.Module, inputs: list[Tensor], device: torch.device, dtype: torch.dtype | None
) -> tuple[list[float], list[Tensor]]:
    """Its forward and backward times, and its outputs."""
    weights = {name: _plausible(p, device, dtype) for name, p in piece.named_parameters()}
    tensors = weights | buffer_copies(piece, device)
    sources = [tensor for tensor in (*inputs, *weights.values()) if tensor.requires_grad]
    outputs: list[Tensor] = []

    def forward() -> None:
        torch.clear_autocast_cache()  # a real step casts its weights anew
        outputs[:] = tensors_in(functional_call(piece, tensors, tuple(inputs)))

    def backward() -> None:
        if ends := [tensor for tensor in outputs if tensor.requires_grad]:
            with torch.autocast(device.type, enabled=False):
                torch.autograd.grad(ends, sources, [t.detach() for t in ends], allow_unused=True)

    trials = [(_time(forward, device), _time(backward, device)) for _ in range(_TRIALS)]
    torch.clear_autocast_cache()
    fresh = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in outputs]
    return [min(times) for times in zip(*trials, strict=True)], fresh


def _plausible(weight: Tensor, device: torch.device, dtype: torch.dtype | None) -> Tensor:
    """Weights that keep values in range, since denormals and NaNs run at other speeds."""
    made = torch.ones(weight.shape, dtype=compute_type(weight, dtype), device=device)
    if weight.ndim > 1 and weight.is_floating_point():
        made.normal_(std=(weight.numel() / len(weight)) ** -0.5)
    return made.requires_grad_(weight.requires_grad)


def _time_transfer(size: int, mesh: Mesh) -> float:
    assert mesh.pipeline is not None
    sent, received = torch.zeros(2, size, dtype=torch.uint8, device=mesh.device)
    shift = partial(pass_on, sent, received, mesh.pipeline.get_group())
    return min(_time(shift, mesh.device) for _ in range(_TRIALS))


def _time(work: Callable[[], Any], device: torch.device) -> float:
    synchronize(device)
    started = perf_counter()
    work()
    synchronize(device)
    return (perf_counter() - started) * 1000
