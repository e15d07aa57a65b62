"""Each data-parallel rank's batch, cut into microbatches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from expbench.config.schema import Job
from expbench.models.nested import leaves_of, map_tensors, tensors_in
from expbench.models.workload import Workload, WorkloadError


class Batch(NamedTuple):
    inputs: Any
    targets: Any


@dataclass(frozen=True)
class GlobalBatch:
    """A `Workload.batch` whose samples are given, and shared out among the ranks."""

    inputs: Any
    targets: Any = None

    def __call__(self, size: int, generator: torch.Generator) -> Batch:
        return Batch(self.inputs, self.targets)


def rank_microbatches(workload: Workload, job: Job, replica: int) -> list[Batch]:
    """The microbatches of one data-parallel rank."""
    generator = torch.Generator().manual_seed(replica_seed(job, replica))
    made = workload.batch(job.batch_size, generator)
    if not isinstance(made, tuple | list) or len(made) != 2:
        raise WorkloadError(
            f"Workload.batch returned {type(made).__name__}: return (inputs, targets), "
            "with targets=None if the loss needs none."
        )
    inputs, targets = made
    batch = Batch(dict(inputs) if isinstance(inputs, Mapping) else inputs, targets)

    shared = isinstance(workload.batch, GlobalBatch)
    rows = job.global_batch_size if shared else job.batch_size
    if not any(_has_rows(tensor, rows) for tensor in tensors_in(batch)):
        shapes = [list(tensor.shape) for tensor in tensors_in(batch)]
        raise WorkloadError(
            f"A batch of {rows} was asked for, but no input has that size on dim 0 (shapes: "
            f"{shapes}), so throughput would be wrong. Build the inputs from the size passed in."
        )
    first = replica * job.batch_size if shared else 0
    size = job.batch_size // job.microbatches
    if size < rows:
        _refuse_hidden_rows(batch, rows)
    starts = range(first, first + job.batch_size, size)
    return [_rows(batch, rows, slice(start, start + size)) for start in starts]


def replica_seed(job: Job, replica: int) -> int:
    """Differs by rank and from the weights' seed, also in the low 32 bits that the CPU keeps."""
    return job.train.seed * 1_000_003 + replica + 500_009


def _rows(batch: Batch, rows: int, wanted: slice) -> Batch:
    """Tensors without the batch on dim 0, such as a shared mask, are passed on whole."""

    def cut(tensor: Tensor) -> Tensor:
        part = tensor[wanted] if _has_rows(tensor, rows) else tensor
        return part.detach().clone().requires_grad_(tensor.requires_grad)

    return map_tensors(cut, batch)


def _refuse_hidden_rows(batch: Batch, rows: int) -> None:
    """They would reach the model whole, which would then do more work than is counted."""
    for leaf in leaves_of(batch):
        held = [leaf, *tensors_in(getattr(leaf, "__dict__", ()))]
        if not isinstance(leaf, Tensor) and any(_has_rows(array, rows) for array in held):
            raise WorkloadError(
                f"The batch holds a {type(leaf).__name__}, which cannot be cut into ranks' shares "
                "or microbatches: pass tensors, in tuples, dicts or dataclasses."
            )


def _has_rows(array: Any, rows: int) -> bool:
    return isinstance(array, Tensor | np.ndarray) and array.shape[:1] == (rows,)
