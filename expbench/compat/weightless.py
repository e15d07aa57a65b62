"""Running a model with no data and no other ranks: fake tensors, and a fake process group."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.library import _scoped_library
from torch.testing._internal.distributed.fake_pg import FakeStore

__all__ = ["FakeTensor", "FakeTensorMode", "active_fake_mode"]

NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)


@contextmanager
def fake_process_group(ranks: int) -> Iterator[None]:
    """This process is rank 0. Its collectives return at once."""
    excepthook = sys.excepthook  # torch makes it put "[rank0]:" before each line
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = excepthook


@contextmanager
def replacing_kernels(key: str, kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Replaces aten operators at a dispatch key. That also reaches a checkpoint's recomputation."""
    with _scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel in kernels.items():
                library.impl(name, kernel, key)
        yield


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return node._sequence_nr() if node else None


def attention_kernel(kind: str, *arguments: Any, **options: Any) -> torch.Tensor:
    """Calls one of scaled_dot_product_attention's kernels: flash, efficient or math."""
    name = "attention_math" if kind == "math" else f"{kind}_attention"
    return getattr(torch.ops.aten, f"_scaled_dot_product_{name}")(*arguments, **options)[0]
