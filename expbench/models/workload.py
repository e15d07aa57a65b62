"""A model together with what it takes to train it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from expbench.models.nested import tensors_in

MakeBatch = Callable[[int, torch.Generator], tuple[Any, Any]]
_HIDDEN_LOSS = (
    "The model returns a scalar among other tensors, so the loss is the mean of them all, and "
    "backward runs through each. If that scalar is your loss, return it alone or under the key "
    "'loss', or give a Workload a loss."
)


class WorkloadError(Exception):
    """A workload breaks its contract. The message says how, so it is shown without a type."""


@dataclass
class Workload:
    """What a factory returns when `(module, inputs)` is not enough.

    Attributes:
        module: The model. It may be on the meta device, to be filled in after sharding.
        batch: Makes one rank's `(inputs, targets)` from a size and a CPU generator. The inputs
            are a tensor, a tuple of positional arguments or a dict of keyword arguments.
        loss: Makes a scalar from `(output, targets)`.
        init_weights: Fills a meta model. By default each module's `reset_parameters` does.
        optimizer: Makes an optimizer from the parameters, in place of `train.optimizer`.
        blocks: What to shard, compile and checkpoint as units: modules, their names or their
            classes. By default the repeated ones.
        tp_plan: How to split tensors: a style, or its name, for each pattern of module names.
        tokens_per_sample: For tokens per second.
        caveats: Sentences to show among the result's warnings.
    """

    module: nn.Module
    batch: MakeBatch
    loss: Callable[[Any, Any], Tensor] | None = None
    init_weights: Callable[[Any], object] | None = None
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer] | None = None
    blocks: Iterable[nn.Module | str | type[nn.Module]] | None = None
    tp_plan: Mapping[str, Any] | None = None
    tokens_per_sample: int | None = None
    caveats: list[str] = field(default_factory=list)

    def loss_of(self, output: Any, targets: Any) -> Tensor:
        if not self.loss and _hides_a_loss(output) and _HIDDEN_LOSS not in self.caveats:
            self.caveats.append(_HIDDEN_LOSS)
        loss = self.loss(output, targets) if self.loss else default_loss(output)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise WorkloadError(f"The loss must be a scalar tensor, not {found}: take its mean.")
        return loss.reshape(()) if loss.ndim else loss


def call(module: Callable[..., Any], inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return module(**inputs)
    return module(*inputs) if isinstance(inputs, tuple | list) else module(inputs)


def _hides_a_loss(output: Any) -> bool:
    """As the common `return logits, loss` does."""
    items = output if isinstance(output, tuple | list) and not hasattr(output, "loss") else ()
    ranks = {item.ndim for item in items if isinstance(item, Tensor) and item.is_floating_point()}
    return 0 in ranks and len(ranks) > 1


def default_loss(output: Any) -> Any:
    if isinstance(output, Tensor) and output.ndim == 0:
        return output
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if named is not None:
        return named
    means = [tensor.float().mean() for tensor in tensors_in(output) if tensor.is_floating_point()]
    if not means:
        raise WorkloadError(
            f"The model's output ({type(output).__name__}) holds no floating-point tensor to make "
            "a loss from: return one, or give a Workload a loss."
        )
    return means[0] if len(means) == 1 else torch.stack(means).mean()
