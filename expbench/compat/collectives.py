"""Functional collectives, which autograd and the compiler can follow, and torch keeps private."""

import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import DeviceMesh

# torch 2.13 deprecates the old name.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def all_to_all(
    rows: Tensor, received: list[int] | None, sent: list[int] | None, mesh: DeviceMesh
) -> Tensor:
    """`sent` and `received` count the rows for and from each rank. None stands for equal counts."""
    return functional.wait_tensor(functional.all_to_all_single_autograd(rows, received, sent, mesh))


def mean_across(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    return functional.all_reduce(tensor, "sum", mesh) / mesh.size()
