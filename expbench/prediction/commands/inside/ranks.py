"""Running rank 0 alone, however the command starts its ranks."""

import os
import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from pathlib import Path
from typing import Any

import torch.distributed as dist

from expbench.prediction.commands.records import Request, first_rank_variables
from expbench.script.changes.hooks import change_arguments
from expbench.script.imports import after_import

_LAUNCHERS = ("torchrun", "accelerate", "trl", "deepspeed", "distributed", "commands")


def visible_gpus(request: Request) -> int:
    """A plain script sees one, since a Trainer would spread over several with DataParallel."""
    if "WORLD_SIZE" in os.environ:
        return min(int(os.environ["WORLD_SIZE"]), request.ranks_per_node)
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):  # by the command: the agent empties it
        return len(listed.split(","))
    program = Path(sys.argv[0])
    is_module = program.suffix == ".py" and "-packages/" in sys.argv[0]
    name = program.parent.name if is_module else program.name
    return request.ranks_per_node if name in _LAUNCHERS else 1


def run_only_the_first(request: Request) -> None:
    _fake_process_groups()
    after_import("torch.distributed.launcher.api", partial(_replace_torchrun, request))
    multiprocessing = import_module("torch.multiprocessing")
    for module in (multiprocessing, import_module("torch.multiprocessing.spawn")):
        vars(module)["start_processes"] = _call_the_first


def _call_the_first(fn: Callable[..., Any], args: Any = (), *_: Any, **options: Any) -> None:
    fn(0, *args)


def _replace_torchrun(request: Request, api: Any) -> None:
    def launch_agent(config: Any, entrypoint: Any, args: list[Any], **options: Any) -> Any:
        per_node, world_size = config.nproc_per_node, config.nproc_per_node * config.max_nodes
        if request.job.script.torchrun:  # world_size was given
            per_node, world_size = request.ranks_per_node, request.job.processes
        os.environ.update(first_rank_variables(world_size, per_node))
        if callable(entrypoint):
            return {0: entrypoint(*args)}
        words = [str(word).replace("${local_rank}", "0") for word in args]
        return os.execvp(entrypoint, [entrypoint, *words])

    api.launch_agent = launch_agent


def _fake_process_groups() -> None:
    """Their collectives return at once."""
    c10d: Any = dist.distributed_c10d
    initialize, new_group = c10d.init_process_group, c10d.new_group

    @wraps(initialize)
    def init_process_group(
        backend: Any = None,
        init_method: Any = None,
        timeout: Any = None,
        world_size: int = -1,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        from expbench.compat.weightless import FakeStore

        size = world_size if world_size > 0 else int(os.environ["WORLD_SIZE"])
        initialize("fake", store=FakeStore(), rank=0, world_size=size)

    @wraps(new_group)
    def new_fake_group(ranks: Any = None, *args: Any, **kwargs: Any) -> Any:
        return new_group(ranks)

    for module in (dist, c10d, dist.device_mesh):
        vars(module).update(init_process_group=init_process_group, new_group=new_fake_group)
    change_arguments(dist.DeviceMesh, lambda given: given.update(device_type="cpu"))
