"""Reaching every process group, whoever made it."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode


def set_collective_timeout(seconds: float) -> None:
    """For groups to come, too: they take torch's default, not the world's, and NCCL's is 10 min."""
    timeout = timedelta(seconds=seconds)
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = timeout
    for group in c10d._world.pg_map:
        with suppress(RuntimeError):  # XCCL cannot change its timeout
            group.set_timeout(timeout)


class CollectiveSpy(TorchDispatchMode):
    """Tells of each collective that runs: its name, its arguments by name, and its group."""

    supports_higher_order_operators = True

    def __init__(self, note: Callable[[str, dict[str, Any], dist.ProcessGroup], None]) -> None:
        super().__init__()
        self._note = note

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled code would fall back to eager

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as the collectives behind it
        if getattr(func, "namespace", "") in ("c10d", "_c10d_functional", "_dtensor"):
            names = (argument.name for argument in func._schema.arguments)
            named = dict(zip(names, args, strict=False))
            if "process_group" in named:
                self._note(func.__name__, named, dist.ProcessGroup.unbox(named["process_group"]))
            elif group := named.get("group_name"):
                if isinstance(group, str):
                    group = c10d._resolve_process_group(named["group_name"])
                self._note(func.__name__, named, group)
        return func(*args, **kwargs or {})
