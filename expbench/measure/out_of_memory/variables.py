"""The line that put a tensor where it is, found from the variables that lead to it.

This is for the tensors that no node of autograd accounts for. Nothing was recorded about them, so
the line is read from the source: the last that assigns the variable, or that fills the container.
"""

import ast
import inspect
import linecache
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from ...system.code import is_framework, is_users
from .lines import Frames

_FILLING_METHODS = ("append", "appendleft", "extend", "insert", "add", "update", "setdefault")
_CONTAINERS = (list, tuple, set, deque, dict)
_HOLDS_NO_TENSOR = (str, bytes, int, float, type(None), type, ModuleType, FunctionType)
_MAX_OBJECTS, _MAX_ITEMS = 100_000, 20_000  # in all, and in one container
_MODULE_LEVEL = "<module>"


class _Write(NamedTuple):
    line: int
    function: str
    in_class: str
    fills: bool  # a container; otherwise it assigns the name


class VariableSearch:
    def __init__(self) -> None:
        self._writes: dict[str, dict[str, list[_Write]]] = {}  # by file, and by name or .attribute
        self._seen: set[int] = set()
        self.found: list[tuple[Tensor, Frames]] = []

    def search(self, frames: list[FrameType], modules: list[nn.Module]) -> None:
        """`frames` are innermost first. A variable whose line is known wins over any other."""
        own = [frame for frame in frames if is_users(frame.f_code.co_filename)]
        variables = [variable for frame in own for variable in self._variables_of(frame)]
        self._follow((value, stack) for value, stack in variables if stack)
        self._follow((value, stack) for value, stack in variables if not stack)
        inner = {id(x) for module in modules for x in vars(module).get("_modules", {}).values()}
        self._follow((module, ()) for module in modules if id(module) not in inner)

    def _variables_of(self, frame: FrameType) -> Iterator[tuple[object, Frames]]:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        writes = self._writes_in(file)
        if function != _MODULE_LEVEL:
            for name, value in list(frame.f_locals.items()):
                own = [write for write in writes.get(name, ()) if write.function == function]
                yield value, _likeliest(file, own, value, frame.f_lineno)
        for name, value in list(frame.f_globals.items()):
            own = [x for x in writes.get(name, ()) if x.fills or x.function == _MODULE_LEVEL]
            if own:
                yield value, _likeliest(file, own, value, frame.f_lineno)

    def _follow(self, roots: Iterable[tuple[object, Frames]]) -> None:
        """Breadth first, so that the variable that is nearest to a tensor names it."""
        waiting: deque[tuple[Any, Frames]] = deque()

        def add(entries: Iterable[tuple[object, Frames]]) -> None:
            for value, stack in entries:
                is_new = id(value) not in self._seen and len(self._seen) < _MAX_OBJECTS
                if is_new and not issubclass(type(value), _HOLDS_NO_TENSOR):
                    self._seen.add(id(value))
                    waiting.append((value, stack))

        add(roots)
        while waiting:
            value, stack = waiting.popleft()
            if not issubclass(type(value), Tensor):
                with suppress(Exception):  # the user's objects may do anything
                    add(islice(self._contents(value, stack), _MAX_ITEMS))
            elif stack:
                self.found.append((value, stack))

    def _contents(self, value: Any, stack: Frames) -> Iterator[tuple[object, Frames]]:
        kind = type(value)
        if issubclass(kind, _CONTAINERS):
            items = dict.values(value) if issubclass(kind, dict) else value
            yield from ((item, stack) for item in items)
            return
        if issubclass(kind, Optimizer):  # its parameters are the model's
            yield value.state, stack
            return
        attributes = dict(object.__getattribute__(value, "__dict__"))
        if is_module := issubclass(kind, nn.Module):
            for registry in ("_parameters", "_buffers", "_modules"):
                attributes |= attributes.pop(registry, {})
        code = getattr(inspect.unwrap(kind.__init__), "__code__", None)
        file = code.co_filename if code else "<built-in>"
        if is_framework(file) or not (is_module or is_users(file)):
            yield from ((item, stack) for item in attributes.values())
            return
        outer = tuple(frame for frame in stack if is_users(frame[0]))
        for name, item in attributes.items():
            writes = self._writes_in(file).get(f".{name}", [])
            own = [write for write in writes if write.in_class == kind.__name__ or write.fills]
            inner = _likeliest(file, own, item, sys.maxsize)
            yield item, inner + outer[:1] if inner else stack

    def _writes_in(self, file: str) -> dict[str, list[_Write]]:
        if file not in self._writes:
            writes = self._writes[file] = defaultdict(list)
            with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
                tree = ast.parse("".join(linecache.getlines(file)))
                for name, write in _find_writes(tree, _MODULE_LEVEL, ""):
                    writes[name].append(write)
        return self._writes[file]


def _likeliest(file: str, writes: list[_Write], value: object, running_line: int) -> Frames:
    """The last before the line that is running. If there is none, it ran in a loop's last turn."""
    is_container = issubclass(type(value), _CONTAINERS)
    fills = [write for write in writes if write.fills and is_container]
    writes = fills or [write for write in writes if not write.fills]
    last_line = running_line if fills else running_line - 1  # it is yet to assign
    writes = [write for write in writes if write.line <= last_line] or writes
    return ((file, writes[-1].line, writes[-1].function),) if writes else ()


def _find_writes(node: ast.AST, function: str, in_class: str) -> Iterator[tuple[str, _Write]]:
    for child in ast.iter_child_nodes(node):
        for name, fills in _written_by(child):
            yield name, _Write(child.lineno, function, in_class, fills)  # type: ignore[attr-defined]
        inner_function = child.name if isinstance(child, ast.FunctionDef) else function
        inner_class = child.name if isinstance(child, ast.ClassDef) else in_class
        yield from _find_writes(child, inner_function, inner_class)


def _written_by(node: ast.AST) -> Iterator[tuple[str, bool]]:
    """The names that a statement or a call writes, and whether it fills them."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if node.func.attr in _FILLING_METHODS:
            yield _name_of(node.func.value), True
        elif node.func.attr == "register_buffer" and node.args:
            yield f".{getattr(node.args[0], 'value', '')}", False
    elif isinstance(node, ast.AugAssign):
        yield _name_of(node.target), True
    elif isinstance(node, ast.Assign | ast.AnnAssign) and not isinstance(node.value, ast.Constant):
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            for each in target.elts if isinstance(target, ast.Tuple) else [target]:
                yield _name_of(each), isinstance(each, ast.Subscript)


def _name_of(node: ast.expr) -> str:
    while isinstance(node, ast.Subscript):
        node = node.value
    return f".{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")
