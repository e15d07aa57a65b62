"""Getting quickly through the calls that are not recorded, such as those of an evaluation."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from expbench.models.nested import tensors_in


class Shortcuts:
    def __init__(self) -> None:
        self.is_on = self.has_gradients = True
        self._skipped: set[nn.Module] = set()  # the blocks that backward will not reach
        self._outputs: dict[Hashable, Any] = {}  # of calls without gradients
        self._passing: dict[Hashable, Any] = {}  # what follows the first output of a kind of block

    def __deepcopy__(self, memo: Any) -> "Shortcuts":
        return self  # the blocks of a model's copy must be turned off too

    def turn_off(self) -> None:
        self.is_on = False
        self._outputs.clear()  # or they would count as the script's memory

    @contextmanager
    def turned_on(self) -> Iterator[None]:
        was_on, self.is_on = self.is_on, True
        try:
            yield
        finally:
            self.is_on = was_on

    def call(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Repeats the answer to an earlier call without gradients that had the same shapes."""
        self.has_gradients = torch.is_grad_enabled()  # a reentrant checkpoint turns them off later
        if self.has_gradients:
            return run(*args, **kwargs)
        key = id(module), _shapes(args), tuple((name, _shapes(x)) for name, x in kwargs.items())
        if key not in self._outputs:
            self._outputs[key] = run(*args, **kwargs)
        return self._outputs[key]

    def skipped_weights(self) -> list[nn.Parameter]:
        """Those that would have got their first gradient since the last time this was called."""
        weights = [weight for block in self._skipped for weight in block.parameters()]
        self._skipped.clear()
        return [weight for weight in weights if weight.requires_grad and weight.grad is None]

    def watch(self, blocks: Iterable[nn.Module]) -> None:
        for block in blocks:
            kind = type(block), _shapes(list(block.parameters()))
            block.forward = partial(self._forward, block, kind, block.forward)

    def _forward(
        self, block: nn.Module, kind: Any, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """A block passes its input on, once one like it has returned a tensor of that shape."""
        hidden = args[0] if args else kwargs.get("hidden_states")
        if not (self.is_on and isinstance(hidden, Tensor)):
            return forward(*args, **kwargs)
        key = kind, _shapes(hidden)
        example, others = self._passing.get(key, (forward, None))
        # The example always runs, so that a checkpoint's recomputation does what its forward did.
        if example is not forward and (hidden.requires_grad or not torch.is_grad_enabled()):
            if self.has_gradients:
                self._skipped.add(block)
            return hidden if others is None else (hidden, *others)
        output = forward(*args, **kwargs)
        first, others = (output[0], output[1:]) if type(output) is tuple else (output, None)
        if (
            _shapes(first) == _shapes(hidden)
            and isinstance(first, Tensor)
            and not tensors_in(others)
        ):
            self._passing.setdefault(key, (forward, others))
        return output


def _shapes(nested: Any) -> Hashable:
    return tuple((x.shape, x.dtype) for x in tensors_in(nested))
