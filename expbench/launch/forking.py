"""Importing torch once in the runner, so that ranks can be forked from it where that is safe."""

import gc
import importlib
import multiprocessing
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from expbench.config.schema import Job
from expbench.launch.task import TASKS, task_of

_CHILD_TIMEOUT_S = 60


class Preloader:
    """Imports modules in the runner, and runs no torch operations.

    Forking is unsafe after a multithreaded operation or any use of an accelerator.
    """

    def __init__(self) -> None:
        self._imported: set[str] = set()
        self._can_use: dict[str, bool] = {}

    def prepare(self, job: Job, rank_module: str) -> str:
        """Imports what the job's ranks will need, and returns the multiprocessing start method."""
        if job.cluster.start_method == "spawn" or job.profiler.nsys or sys.platform != "linux":
            return "spawn"
        references = [TASKS[job.task], job.model.builder] if job.has_workload else []
        modules = [rank_module, *task_of(job).preloaded(job)]
        modules += [reference.rpartition(":")[0] for reference in references]
        # A user's module may run torch ops on import, after which forked children hang.
        modules = [name for name in modules if name.startswith("expbench.")]
        if job.model.library == "hf":
            modules.append("transformers.modeling_layers")
        if job.model.lora.rank:
            modules.append("peft")
        if job.compiler.backend and job.device == "cpu":  # on a GPU, it may initialize the device
            modules.append("expbench.compat.backends")
        self.preload(modules)
        # Wherever there is a GPU, torch's optimizers call CUDA even for weights on the CPU.
        device = "cuda" if job.device == "cpu" and _has_cuda() else job.device
        if device == "cpu" or job.script.command:  # a command starts a new Python
            return "fork"
        if device not in self._can_use:
            self._can_use[device] = child_can_use(device)
        return "fork" if self._can_use[device] else "spawn"

    def preload(self, modules: Sequence[str]) -> None:
        if self._imported.issuperset(modules):
            return
        # Lets libraries ask whether there is a GPU without initialising CUDA.
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        gc.disable()  # imports make little garbage, and take a fifth longer with collection on
        for module in modules:
            with suppress(Exception):  # the rank will hit the same error, and report it
                importlib.import_module(module)
        gc.freeze()  # so that a child's collections neither scan nor copy our pages
        gc.enable()
        self._imported.update(modules)
        self._can_use.clear()


def _has_cuda() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].cuda.is_available()


def child_can_use(device: str) -> bool:
    """Returns whether a forked child can use the device.

    It has to be tried, since an import can initialize CUDA without torch knowing.
    """
    child = multiprocessing.get_context("fork").Process(target=_use_device, args=(device,))
    child.start()
    child.join(_CHILD_TIMEOUT_S)
    child.kill()
    child.join()
    return child.exitcode == 0


def _use_device(device: str) -> None:
    import torch

    torch.ones(1, device=device).item()
