"""Starting ranks from a process that has already paid for importing torch, where that is safe."""

import gc
import importlib
import multiprocessing
import os
import sys
from contextlib import suppress

from expbench.config.schema import Job

_CANARY_TIMEOUT_S = 60
_RANK_MODULES = tuple(
    f"expbench.engine.{name}" for name in ("measure", "verify", "collectives", "environment")
)


class Forker:
    """Keeps the runner fit to fork: it imports, and never computes or touches an accelerator."""

    def __init__(self) -> None:
        self._imported: set[str] = set()
        self._can_use: dict[str, bool] = {}

    def prepare(self, job: Job) -> str:
        """Imports what the job's ranks will need, and says how to start them."""
        if job.cluster.start_method == "spawn" or job.profiler.nsys or sys.platform != "linux":
            return "spawn"
        modules = [*_RANK_MODULES, job.model.builder.rpartition(":")[0]]
        # A user's module may compute as it is imported, after which forked children hang.
        if fresh := [m for m in modules if m.startswith("expbench.") and m not in self._imported]:
            self._import(fresh)
        if job.device == "cpu":
            return "fork"
        if job.device not in self._can_use:
            self._can_use[job.device] = child_can_use(job.device)
        return "fork" if self._can_use[job.device] else "spawn"

    def _import(self, modules: list[str]) -> None:
        # Lets libraries ask whether there is a GPU without initialising CUDA.
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        gc.disable()  # imports make little garbage, and take a fifth longer with collection on
        for module in modules:
            with suppress(Exception):  # the rank will meet the same error, and report it
                importlib.import_module(module)
        gc.freeze()  # so that a child's collections neither scan nor copy our pages
        gc.enable()
        self._imported.update(modules)
        self._can_use.clear()


def child_can_use(device: str) -> bool:
    """Tries it, since an import can initialise the driver without torch knowing."""
    canary = multiprocessing.get_context("fork").Process(target=_touch, args=(device,))
    canary.start()
    canary.join(_CANARY_TIMEOUT_S)
    canary.kill()
    canary.join()
    return canary.exitcode == 0


def _touch(device: str) -> None:
    import torch

    torch.ones(1, device=device).item()
