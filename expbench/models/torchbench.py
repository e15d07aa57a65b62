"""A model from the user's clone of github.com/pytorch/benchmark.

Its models share no interface for a loss, so this reads the attributes that most of them use.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from expbench.config.errors import Conflict
from expbench.config.schema import Job
from expbench.models.batches import GlobalBatch
from expbench.models.workload import Workload, WorkloadError, default_loss


def build(job: Job) -> Workload:
    benchmark = _load(job)
    module, inputs = benchmark.get_module()
    if not isinstance(module, nn.Module):
        raise Conflict(f"torchbench's {job.model.name} is no torch module, so nothing trains.")
    criterion, targets = _criterion(benchmark, job.global_batch_size)
    workload = Workload(module.train(), GlobalBatch(inputs, targets))
    workload.optimizer = _optimizer(benchmark)

    def loss(output: Any, targets: Any) -> Tensor:
        parts = output if isinstance(output, tuple) else (output,)
        if criterion:
            return criterion(parts[0].float(), targets)
        scalars = [part for part in parts if isinstance(part, Tensor) and part.ndim == 0]
        return scalars[0] if len(scalars) == 1 else default_loss(output)

    workload.loss = loss
    if criterion is None:
        workload.caveats.append(
            f"torchbench's {job.model.name} exposes no criterion, so the loss is the one in its "
            "output, or else that output's mean. For another, wrap it with model=custom."
        )
    return workload


def _load(job: Job) -> Any:
    assert job.model.checkout is not None
    sys.path.insert(0, job.model.checkout)
    name = job.model.name
    try:
        from torchbenchmark import load_model_by_name

        model_class = load_model_by_name(name)
        return model_class(test="train", device=job.device, batch_size=job.global_batch_size)
    except ImportError as error:
        raise WorkloadError(
            f"torchbench's {name} needs more ({error}): run `python install.py {name}` in "
            f"{job.model.checkout}."
        ) from None
    except NotImplementedError as error:
        mend = ""
        if "batch size" in str(error):
            mend = f" Use train.global_batch_size={model_class.DEFAULT_TRAIN_BSIZE}."
        raise Conflict(f"torchbench's {name} refuses: {str(error).rstrip('.')}.{mend}") from None


def _criterion(benchmark: Any, rows: int) -> tuple[Callable[..., Tensor] | None, Tensor | None]:
    if hasattr(getattr(benchmark, "cfg", None), "loss"):  # its timm models
        return benchmark.cfg.loss, torch.randint(benchmark.cfg.num_classes, (rows,))
    criterion = _first(benchmark, "criterion", "loss_fn")
    targets = _first(benchmark, "example_target", "example_outputs")
    targets = targets[0] if isinstance(targets, tuple) else targets
    return (criterion, targets) if criterion and isinstance(targets, Tensor) else (None, None)


def _optimizer(benchmark: Any) -> Callable[..., torch.optim.Optimizer] | None:
    """The same kind with the same settings, since its own holds the unsharded parameters."""
    own = benchmark.get_optimizer()
    if not isinstance(own, torch.optim.Optimizer):
        return None
    kind: Any = type(own)
    accepted = inspect.signature(kind).parameters
    settings = {name: value for name, value in own.defaults.items() if name in accepted}
    return lambda parameters: kind(parameters, **settings)


def _first(holder: Any, *names: str) -> Any:
    return next((getattr(holder, name) for name in names if hasattr(holder, name)), None)
