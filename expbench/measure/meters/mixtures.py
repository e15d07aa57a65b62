"""Finding the work of experts that a router weights by zero.

Some mixtures, as transformers' Llama 4, run every expert on every token, and keep only the top k.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from expbench.compat.autograd import next_node_number
from expbench.compat.dispatch import is_in_backward
from expbench.compat.operators import during_backward, nodes_since
from expbench.models.finding_experts import expert_modules
from expbench.models.nested import tensors_in


@dataclass
class _Mixture:
    """A module with a child that holds experts, and what its latest forward did."""

    experts: nn.Module
    count: int
    tokens: int = 0
    top_k: int | None = None
    runs_all: bool = False  # every expert on every token
    flops: float = 0  # of the experts
    nodes: set[Any] = field(default_factory=set)  # of their backward


class MixtureObserver(TorchFunctionMode):
    """`executed` returns the FLOPs run so far. `report` is called with those that were wasted."""

    def __init__(self, executed: Callable[[], float], report: Callable[[float], None]) -> None:
        super().__init__()
        self._executed, self._report = executed, report
        self._running: _Mixture | None = None
        self._start: tuple[float, int] = 0, 0  # FLOPs and autograd node number, before the experts
        self._flops_before_node: float = 0  # of the experts' backward
        self.idle_parameters: dict[int, int] = {}  # by mixture: those that a token does not use

    @contextmanager
    def watching(self, *models: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            found = {module: each for model in models for module, each in _mixtures(model)}
            for module, mixture in found.items():
                enter, leave = partial(self._enter, mixture), partial(self._leave, mixture)
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(leave))
                after_experts = partial(self._after_experts, mixture)
                for part in _called_parts(mixture.experts):
                    stack.enter_context(part.register_forward_pre_hook(self._before_experts))
                    stack.enter_context(part.register_forward_hook(after_experts))
            if found:
                stack.enter_context(self)
                stack.enter_context(during_backward(self))
            yield

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        output, mixture = func(*args, **kwargs or {}), self._running
        if mixture and args and func in (torch.topk, Tensor.topk):
            scores, chosen = args[0], output[0]
            if scores.numel() == mixture.tokens * mixture.count > 0:
                mixture.top_k = chosen.numel() // mixture.tokens
        return output

    def _enter(self, mixture: _Mixture, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = [each for each in tensors_in((args, kwargs)) if each.is_floating_point()]
        mixture.tokens = inputs[0].shape[:-1].numel() if inputs else 0
        mixture.top_k, mixture.flops, mixture.nodes = None, 0, set()
        self._running = mixture

    def _before_experts(self, *_: object) -> None:
        self._start = self._executed(), next_node_number()

    def _after_experts(self, mixture: _Mixture, module: nn.Module, args: Any, output: Any) -> None:
        flops, first_node = self._start
        mixture.flops += self._executed() - flops
        mixture.nodes |= nodes_since(first_node, tensors_in(output))

    def _leave(self, mixture: _Mixture, *_: object) -> None:
        self._running, nodes, mixture.nodes = None, mixture.nodes, set()
        if not mixture.top_k:
            return
        idle, weights = mixture.count - mixture.top_k, list(mixture.experts.parameters())
        self.idle_parameters[id(mixture)] = sum(map(torch.numel, weights)) // mixture.count * idle
        least_ndim = 2 if isinstance(mixture.experts, nn.ModuleList) else 3
        matrices = sum(each.numel() for each in weights if each.ndim >= least_ndim)
        share = idle / mixture.count
        if not is_in_backward():  # a recomputation's FLOPs are counted separately
            mixture.runs_all = mixture.flops >= 2 * mixture.tokens * matrices
        if not mixture.runs_all:
            return
        if not is_in_backward():
            self._report(share * mixture.flops)
        for node in nodes:
            node.register_prehook(self._before_node)
            node.register_hook(partial(self._after_node, share))

    def _before_node(self, *_: object) -> None:
        self._flops_before_node = self._executed()

    def _after_node(self, share: float, *_: object) -> None:
        self._report(share * (self._executed() - self._flops_before_node))


def _mixtures(model: nn.Module) -> Iterator[tuple[nn.Module, _Mixture]]:
    routed = set(expert_modules(model).values())  # these run only on the tokens routed to them
    for module in model.modules():
        for name, child in module.named_children():
            is_candidate = "expert" in name and "shared" not in name and child not in routed
            if is_candidate and (count := _expert_count(child)):
                yield module, _Mixture(child, count)


def _expert_count(experts: nn.Module) -> int | None:
    if isinstance(experts, nn.ModuleList):
        return len(experts)
    weights = list(experts.parameters())
    is_stacked = any(x.ndim == 3 for x in weights) and len({x.shape[:1] for x in weights}) == 1
    return len(weights[0]) if is_stacked else None


def _called_parts(experts: nn.Module) -> Sequence[nn.Module]:
    return list(experts.children()) if isinstance(experts, nn.ModuleList) else [experts]
