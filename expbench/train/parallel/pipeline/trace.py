"""A traced model as a sequence of segments. Any consecutive segments can form a pipeline stage."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor, fx, nn

from expbench.models.batches import Batch
from expbench.models.finding_experts import expert_modules
from expbench.models.leaves import leaf_modules
from expbench.models.nested import map_tensors, tensors_in
from expbench.models.workload import Workload, call
from expbench.train.parallel.parameters import call_with, first_names
from expbench.train.parallel.pipeline.recorder import Recorder


@dataclass(frozen=True)
class Segment:
    """A trainable module or parameter, and the operations that follow it up to the next one."""

    name: str
    first_node: int
    parameters: dict[str, int]  # sizes, by each parameter's first name in the model


def trace_model(
    workload: Workload, blocks: Sequence[str], batch: Batch, device: torch.device, dtype: Any
) -> "Trace":
    """Traces the model with dummy weights that take next to no memory. `blocks` are never split."""
    model = workload.module

    @cache
    def constant(shape: torch.Size, dtype: torch.dtype) -> Tensor:
        return torch.full(shape, 0.01, dtype=dtype, device=device)

    def dummy(weight: Tensor) -> Tensor:
        # A grouped matmul refuses strides of 0, so all experts share one real matrix.
        stored = constant(
            weight.shape[1:] if weight in stacked else (), compute_type(weight, dtype)
        )
        return stored.detach().requires_grad_(weight.requires_grad).expand(weight.shape)

    stacked = {weight for each in expert_modules(model).values() for weight in each.parameters()}
    weights = {name: dummy(weight) for name, weight in model.named_parameters()}
    named = weights | buffer_copies(model, device)
    recorder = Recorder(named, set(weights), device)
    batch = map_tensors(torch.clone, batch)
    for tensor in tensors_in(batch):
        recorder.add_input(tensor)

    def forward() -> Tensor:
        with recorder.watching(dict(leaf_modules(model, blocks))):
            return workload.loss_of(call(model, batch.inputs), batch.targets)

    # No backward follows, so no activations need to be saved.
    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
        recorder.finish(call_with(model, named, forward))
    return Trace(model, list(recorder.graph.nodes), recorder.constants)


class Trace:
    def __init__(self, model: nn.Module, nodes: list[fx.Node], constants: dict[str, Any]) -> None:
        self.model = model
        self._nodes = nodes
        self._constants = constants
        self._indices = {node: index for index, node in enumerate(nodes)}
        self._first_name = first_names(model)
        self.segments = list(self._segments())

    def parameters_by_stage(self, starts: Sequence[int]) -> list[dict[str, str]]:
        """For each stage, maps its parameter names to their first names in the model."""
        return [
            {
                name: self._first_name[name]
                for node in self._nodes[self._span(first, end)]
                for name in self._parameter_names(node)
            }
            for first, end in pairwise([*starts, len(self.segments)])
        ]

    def stage(self, first: int, end: int, copied: Sequence[nn.Module] = ()) -> fx.GraphModule:
        """Builds a stage from segments `first` up to `end`.

        It shares the model's modules, except those in `copied`, which are deep-copied. It takes the
        previous stage's outputs followed by the batch's tensors, and returns the values that later
        stages need, or the loss.
        """
        span, graph = self._span(first, end), fx.Graph()
        inputs = [node for node in self._nodes if node.op == "placeholder"]
        values = {
            node: graph.placeholder(node.name) for node in self._live_across(span.start) + inputs
        }

        def value(node: fx.Node) -> fx.Node:
            if node not in values:
                values[node] = graph.node_copy(node, value)
            return values[node]

        for node in self._nodes[span]:
            value(node)
        if end < len(self.segments):
            # Cloned, because a schedule detaches outputs in place and does not make them contiguous
            # before sending.
            graph.output(
                tuple(
                    graph.call_method(
                        "clone", (value(n),), {"memory_format": torch.contiguous_format}
                    )
                    for n in self._live_across(span.stop)
                )
            )
        targets = [str(n.target) for n in graph.nodes if n.op in ("call_module", "get_attr")]
        attributes = {name: self._target(name) for name in targets}
        to_copy = {
            name: item for name, item in attributes.items() if any(item is m for m in copied)
        }
        return fx.GraphModule(attributes | copy.deepcopy(to_copy), graph)

    def _span(self, first: int, end: int) -> slice:
        bounds = [*(segment.first_node for segment in self.segments), len(self._nodes)]
        return slice(bounds[first], bounds[end])

    def _live_across(self, cut: int) -> list[fx.Node]:
        return [
            node
            for node in self._nodes[:cut]
            if node not in self._recomputable
            and any(self._indices[user] >= cut for user in node.users)
        ]

    @cached_property
    def _recomputable(self) -> set[fx.Node]:
        """Nodes that depend only on the batch, such as masks. Each stage recomputes them."""
        local = {node for node in self._nodes if node.op == "placeholder"}
        for node in self._nodes:
            is_fixed = not any(map(node.meta.get, ("learned", "random", "mutated", "alters")))
            if is_fixed and local.issuperset(node.all_input_nodes):
                local.add(node)
        return local

    def _segments(self) -> Iterator[Segment]:
        # A value and the op that changes it in place must be in one stage.
        inseparable = {
            index
            for node in self._nodes
            if "alters" in node.meta
            for index in range(self._indices[node.meta["alters"]] + 1, self._indices[node] + 1)
        }
        weights = dict(self.model.named_parameters(remove_duplicate=False))
        starts: dict[str, int] = {}
        for index, node in enumerate(self._nodes):
            trains = any(weights[name].requires_grad for name in self._parameter_names(node))
            # An op's parameters are fetched together just before it, so do not split among them.
            is_mid_op = self._nodes[index - 1].op == "get_attr"
            if trains and not (starts and (index in inseparable or is_mid_op)):
                calls = sum(name.partition("@")[0] == node.target for name in starts)
                starts[f"{node.target}@{calls + 1}" if calls else str(node.target)] = (
                    index if starts else 0
                )
        for name, (start, end) in zip(
            starts, pairwise([*starts.values(), len(self._nodes)]), strict=True
        ):
            used = chain.from_iterable(map(self._parameter_names, self._nodes[start:end]))
            yield Segment(name, start, {self._first_name[n]: weights[n].numel() for n in used})

    def _parameter_names(self, node: fx.Node) -> list[str]:
        target = str(node.target)
        if node.op == "call_module":
            inside = self.model.get_submodule(target).named_parameters(target)
            return [name for name, _ in inside]
        return [target] if node.op == "get_attr" and target in self._first_name else []

    def _target(self, name: str) -> Any:
        if name in self._constants:
            return self._constants[name]
        return reduce(getattr, name.split("."), self.model)


def compute_type(weight: Tensor, gathered_as: torch.dtype | None) -> torch.dtype:
    return gathered_as if gathered_as and weight.is_floating_point() else weight.dtype


def buffer_copies(model: nn.Module, device: torch.device) -> dict[str, Tensor]:
    """Copies the buffers, so that a trial run does not change batch norm statistics."""
    return {
        name: torch.ones_like(buffer, device=device)
        if buffer.is_meta
        else buffer.to(device, copy=True)
        for name, buffer in model.named_buffers()
    }
