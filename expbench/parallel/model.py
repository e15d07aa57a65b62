"""A model after parallelism, as the step and the verification see it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from expbench.parallel.pipeline.stages import Pipeline

Context = Callable[[], AbstractContextManager[object]]
# Called with a phase's name around that phase: a stopwatch, or the profiler's ranges.
Phase = Callable[[str], AbstractContextManager[object]]


@dataclass(frozen=True)
class ParallelModel:
    module: nn.Module  # what the step calls; of a pipeline, this rank's stages
    parts: list[nn.Module]  # the same, under the names that the plain model uses
    # Around every microbatch but the last. FSDP reduces after each all the same: putting that off
    # would keep whole gradients on every rank.
    accumulating: Context = nullcontext
    gathered: Context = nullcontext  # within it, a parameter is whole or else a DTensor
    hidden_state: Callable[[], object] = tuple  # tensors that last, and that no module holds
    pipeline: "Pipeline | None" = None

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """What this rank holds, under every name that it has."""
        for part in self.parts:
            for name, parameter in part.named_parameters(remove_duplicate=False):
                yield name.replace("_fsdp_wrapped_module.", ""), parameter
