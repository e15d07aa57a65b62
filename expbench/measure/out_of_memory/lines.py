"""Which line of code created each node of autograd's graph.

Python's line tracing runs from the first forward pass until its backward, and notes the numbers of
the nodes that each line creates. It sees no tensor and changes no operator. A later step's nodes
get the same lines, as far as they are the same operators in the same order.
"""

import inspect
import sys
from bisect import bisect_right
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from ...compat.autograd import enters_compiled_code, next_node_number, node_number
from ...system.code import is_framework
from .graph import nodes_behind, separate_graphs

Frames = tuple[tuple[str, int, str], ...]  # the file, line and function of each, innermost first

_MAX_EVENTS = 500_000  # at about a microsecond each
_BACKWARD_FILE = torch.autograd.__file__


class LineTracer:
    def __init__(self) -> None:
        self._has_started = self._is_on = False
        self._events = 0
        self._is_traced: dict[str, bool] = {}  # by file
        self._frame: FrameType | None = None  # the innermost traced one
        self._line = 0
        # The nodes from `_numbers[n]` up to the next number were created at `_stacks[n]`.
        self._numbers: list[int] = []
        self._stacks: list[Frames] = []
        self._interned: dict[Frames, Frames] = {}
        self._names: dict[int, str] = {}  # of the nodes of the first backward, by number

    def start(self) -> None:
        """Only once, and never in place of a debugger, or where Dynamo would compile the tracer."""
        has_started, self._has_started = self._has_started, True
        if has_started or sys.gettrace() is not None:
            return
        running = list(_outwards(inspect.currentframe()))
        if any(enters_compiled_code(frame.f_code) for frame in running):
            return
        for frame in running:
            # Python 3.10 would keep a copy of a traced function's variables until it returns.
            is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
            if self._traces(frame.f_code) and not (is_function and sys.version_info < (3, 11)):
                frame.f_trace = self._on_event
        self._numbers, self._is_on = [next_node_number()], True
        sys.settrace(self._on_call)

    def stop(self) -> None:
        """Call it on the thread that started it."""
        if not self._is_on:
            return
        self._is_on, self._frame = False, None
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        for frame in _outwards(inspect.currentframe()):
            if frame.f_trace == self._on_event:
                frame.f_trace = None

    def stacks_of(self, nodes: list[Any]) -> dict[Any, Frames]:
        """`nodes` are oldest first. Those whose line is not known are left out."""
        found = {node: self._stack_of(node_number(node)) for node in nodes}
        later = [node for node in nodes if self._names and node_number(node) >= self._numbers[-1]]
        graphs = separate_graphs(later)
        # A small graph beside the model's might begin with the same operators by chance.
        enough = min(len(self._names), max(map(len, graphs), default=0))
        for graph in graphs:
            if len(graph) >= enough:
                found |= self._like_the_first(graph)
        return {node: stack for node, stack in found.items() if stack}

    def _like_the_first(self, graph: list[Any]) -> dict[Any, Frames]:
        shift, found = node_number(graph[0]) - min(self._names), {}
        for node in graph:
            number = node_number(node) - shift
            if number >= self._numbers[-1] or self._names.get(number, node.name()) != node.name():
                break
            found[node] = self._stack_of(number)
        return found if 2 * len(found) >= min(len(graph), len(self._names)) else {}

    def _stack_of(self, number: int) -> Frames:
        index = bisect_right(self._numbers, number) - 1
        return self._stacks[index] if 0 <= index < len(self._stacks) else ()

    def _traces(self, code: CodeType) -> bool:
        if (is_traced := self._is_traced.get(code.co_filename)) is None:
            is_traced = self._is_traced[code.co_filename] = not is_framework(code.co_filename)
        return is_traced

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        """An exception in here would be raised in the traced code."""
        try:
            code = frame.f_code
            self._events += 1
            is_backward = code.co_name == "backward" and code.co_filename == _BACKWARD_FILE
            if is_backward or enters_compiled_code(code) or self._events > _MAX_EVENTS:
                self._note_new_nodes()
                self.stop()
                if is_backward:
                    self._note_graph(frame.f_locals["tensors"])
            elif self._traces(code):
                return self._on_event(frame, event, argument)
        except Exception:
            self.stop()
        return None

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        try:
            self._events += 1
            if not self._is_on or self._events > _MAX_EVENTS:
                self.stop()
                return None
            self._note_new_nodes()
            current: FrameType | None = frame
            if event == "return":
                current = next((x for x in _outwards(frame.f_back) if self._traces(x.f_code)), None)
            self._frame = current if current and (current.f_trace or event == "call") else None
            self._line = (current.f_lineno or 0) if current else 0
        except Exception:
            self.stop()
            return None
        return self._on_event

    def _note_new_nodes(self) -> None:
        """They were created by the line that has been running since the last event."""
        if (number := next_node_number()) == self._numbers[-1]:
            return
        stack = tuple(
            (x.f_code.co_filename, self._line if x is self._frame else x.f_lineno, x.f_code.co_name)
            for x in _outwards(self._frame)
            if self._traces(x.f_code) or x.f_code.co_filename.endswith("checkpoint.py")
        )
        self._stacks.append(self._interned.setdefault(stack, stack))
        self._numbers.append(number)

    def _note_graph(self, outputs: Any) -> None:
        outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
        nodes = nodes_behind(getattr(output, "grad_fn", None) for output in outputs)
        self._names = {node_number(node): node.name() for node in nodes}


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
