"""What a recording has to know of a model beyond its operators: its experts and its masks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from expbench.compat.operators import during_backward
from expbench.measure.meters.attention import AttentionObserver
from expbench.measure.meters.masks import Shares
from expbench.measure.meters.mixtures import MixtureObserver
from expbench.measure.meters.replay import TooLarge
from expbench.models.emulated_grouped import AnyGroupedMatmul
from expbench.models.experts import expert_count
from expbench.models.finding_experts import expert_modules
from expbench.prediction import caveats
from expbench.prediction.recording.tracer import Tracer


class Watchers:
    """Routes tokens evenly, and takes masked attention and idle experts out of the FLOPs."""

    def __init__(self, tracer: Tracer, *models: nn.Module, is_gpu: bool = True) -> None:
        self._tracer, self._models, self._is_gpu = tracer, models, is_gpu
        self._caveats: list[str] = []
        self._knows_masks = True

    @contextmanager
    def watching(self, reads_masks: bool = True, emulates_grouped: bool = True) -> Iterator[None]:
        """Enter it before the step. Models that call torch's grouped matmul need the emulation."""
        experts = [each for model in self._models for each in expert_modules(model).values()]
        with ExitStack() as stack:
            for module in experts:
                route = partial(self._route_evenly, expert_count(module))
                stack.enter_context(module.register_forward_pre_hook(route))
            if experts and emulates_grouped:
                grouped = stack.enter_context(AnyGroupedMatmul())
                stack.enter_context(during_backward(grouped))  # for a checkpoint's recomputation
            mixtures = MixtureObserver(lambda: self._tracer.executed_flops, self._discard)
            stack.enter_context(mixtures.watching(*self._models))
            if reads_masks:
                attention = AttentionObserver(self._mask, self._mask_values)
                stack.enter_context(attention.watching(*self._models))
            yield

    @property
    def knows_flops(self) -> bool:
        return self._knows_masks and not (self._tracer.opaque or self._tracer.is_uneven)

    @property
    def caveats(self) -> list[str]:
        found, tracer = list(dict.fromkeys(self._caveats)), self._tracer
        modules = [each for model in self._models for each in model.modules()]
        if self._is_gpu and any(isinstance(each, nn.RNNBase) for each in modules):
            found.append(caveats.RECURRENT)
        if tracer.opaque:
            found.append(caveats.opaque(sorted(tracer.opaque)))
        if tracer.shapeless:
            names = ", ".join(sorted(tracer.shapeless))
            found.append(f"Only the FLOPs of {names} are known: they are costed as a matmul's.")
        if tracer.guessed_values:
            found.append(caveats.READS_VALUES)
        return found

    def _route_evenly(self, experts: int, module: nn.Module, args: Any) -> Any:
        if len(args) < 2 or self._tracer.knows(args[1]):
            return None
        self._caveats.append(caveats.EVEN_ROUTING)
        tokens, chosen, *others = args
        with self._tracer.unobserved():
            even = torch.arange(chosen.numel()).view(chosen.shape) % experts
        return tokens, even, *others

    def _discard(self, flops: float) -> None:
        """They take their time, but are not the model's FLOPs."""
        self._tracer.log.count_flops(-flops)

    def _mask(self, flops: int, shares: Shares) -> None:
        self._discard(flops * (1 - shares.counted))

    def _mask_values(self, mask: Tensor) -> Tensor | None:
        try:
            return mask if self._tracer.knows(mask) else self._tracer.replay.values(mask)
        except TooLarge as error:
            self._knows_masks = False
            self._caveats.append(f"FLOPs and MFU are unknown: {error}.")
            return None
