"""torch.compile, applied to a whole model or to its blocks, and what came of it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from expbench.config.references import load_reference
from expbench.config.schema import Job
from expbench.engine.internals import compiler as internals
from expbench.results.samples import CompileRecord


class GraphPrinter:
    """The `print` backend."""

    def __init__(self) -> None:
        self.printed = 0

    def __call__(self, graph: fx.GraphModule, example_inputs: Any) -> Callable[..., Any]:
        self.printed += 1
        print(f"Captured graph {self.printed}:\n{graph.print_readable(print_output=False)}")
        return graph.forward


class Compilation:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._printer = GraphPrinter()
        self._frames_in_warm_up = 0

    def apply(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        options = self._job.compiler
        if options.backend is None:
            return
        units = blocks if options.scope == "blocks" else [model]
        if options.scope == "model" and self._job.parallelism.gathers_in_hooks:
            # After the graph breaks at FSDP's hooks, dynamo does not enter torch.nn's own layers.
            units = [*blocks, model]
        internals.configure_dynamo(options.optimize_ddp, len(units), self._job.verbose)
        if options.backend == "inductor":
            internals.keep_headers_in_compile_cache()
            if self._job.parallelism.data == "simple_fsdp":
                internals.bucket_and_schedule_collectives(self._job.parallelism.bucket_cap_mb)
        for unit in units:
            # Only forward, so that the hooks of DDP and FSDP stay outside the graph rather than
            # break it, and parameters keep their names.
            unit.forward = torch.compile(
                unit.forward,
                backend=self._backend(options.backend),
                mode=options.mode if options.backend == "inductor" else None,
                dynamic=options.dynamic,
                fullgraph=options.fullgraph,
            )

    def end_warm_up(self) -> None:
        self._frames_in_warm_up = internals.frames_compiled()
        internals.stop_compile_workers()

    def record(self) -> CompileRecord | None:
        if self._job.compiler.backend is None:
            return None
        return CompileRecord(
            seconds=internals.compile_seconds(),
            graphs=max(internals.graphs(), self._printer.printed),
            graph_breaks=internals.graph_breaks(),
            recompiles=internals.recompiles(),
            in_timed_steps=internals.frames_compiled() - self._frames_in_warm_up,
        )

    def warnings(self) -> Iterator[str]:
        if internals.gave_up_recompiling():
            yield (
                "Dynamo hit its recompile limit, so part of the model ran eagerly. "
                "Try compiler.dynamic=true, or see the cause with verbose=true."
            )
        if internals.skipped_cuda_graphs():
            yield "Part of the model ran without CUDA graphs. Rank 0's log says why."

    def _backend(self, name: str) -> str | Callable[..., Any]:
        if name == "print":
            return self._printer
        return load_reference(name) if ":" in name else name
