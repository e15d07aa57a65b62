"""What the stack of an allocation says: the user's line, the phase of the step, and the purpose."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from expbench.system.code import is_framework, is_users

_MAX_TEXT, _MAX_CACHED = 500, 200_000
_FIELDS = itemgetter("filename", "line", "name")
_NATIVE_FILE = re.compile(r"^(\?\?|:0|)$|\.(c|cc|cpp|cxx|cu|cuh|h|hpp|S|so)$")

# Each is searched for in "FILE FUNCTION". For the phase and the category, the first match counts.
_PHASES = {
    "optimizer": r"torch/optim/|torch/distributed/optim/|deepspeed/.* step$",
    "backward": r" (backward|_engine_run_backward|recompute_fn)$|autograd::(python::Python)?Engine"
    r"|Backward\d*::apply",
    "forward": r" (forward|_call_impl|training_step|compute_loss)$|torch/nn/functional\.py",
}
_CATEGORIES = {
    "parameters": r"torch/nn/modules/\w+\.py (__init__|_apply|convert)$| from_pretrained$"
    r"|/fsdp/.* (\w*all_gather\w*|\w*unshard\w*|_init_sharded_param|_get_shard|flatten_tensors)$",
    "optimizer_state": r"torch/optim/.* (_init_group|load_state_dict)$",
    "gradients": r"parallel/distributed\.py _ddp_init_helper$|Reducer::initialize_buckets",
    # SGD makes its momentum in those functions.
    "temporary": r"torch/optim/.* _(single_tensor|multi_tensor|fused)_(?!sgd)"
    r"|torch/nn/utils/clip_grad",
    "other": r"getCurrentCUDABlasHandle|getNewWorkspace|getNewCUDABlasLtWorkspace",
}
_TRAITS = {
    "loss": r"(?i) .*(cross_?entropy|log_?softmax|nll_?loss)",
    "softmax": r"(?i) .*(?<!log)(?<!log_)softmax",
    "attention": r"(?i) .*(attention|attn)",
    "sharded": r"/fsdp/|deepspeed/runtime/zero/",
    "checkpointed": r"torch/utils/checkpoint\.py|/checkpoint_activation\.py",
}


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Stack(NamedTuple):
    site: Frame | None = None  # the innermost frame outside installed libraries
    library: Frame | None = None  # the innermost within that, in a library other than torch
    phase: str | None = None
    category: str | None = None  # if the stack alone settles it
    traits: frozenset[str] = frozenset()  # keys of _TRAITS, and "recomputed"
    has_python: bool = False
    is_empty: bool = True  # makes a stack without frames unequal to every other


class _Function(NamedTuple):
    kind: str  # native, framework, library or user
    file: str
    name: str
    phase: str | None
    category: str | None
    traits: frozenset[str]


class Stacks:
    """Numbers the distinct stacks of one snapshot, which must outlive it. 0 is the empty one."""

    def __init__(self) -> None:
        self._numbers = {Stack(): 0}
        # torch shares the frames' dicts among stacks, so their ids identify a stack quickly.
        self._by_ids: dict[tuple[int, ...], int] = {(): 0}

    def number(self, frames: Sequence[Any] | None) -> int:
        ids = tuple(map(id, frames or ()))
        if (number := self._by_ids.get(ids)) is None:
            stack = _read_stack(tuple(map(_FIELDS, frames or ())))
            number = self._numbers.setdefault(stack, len(self._numbers))
            if len(self._by_ids) < _MAX_CACHED:
                self._by_ids[ids] = number
        return number

    def all(self) -> list[Stack]:
        return list(self._numbers)


@lru_cache(maxsize=_MAX_CACHED)
def _read_stack(frames: tuple[tuple[str, int, str], ...]) -> Stack:
    """The innermost frame comes first."""
    site = library = phase = category = None
    traits, has_python = frozenset[str](), False
    for file, line, name in frames:
        function = _read_function(file, name)
        if function.kind != "native":
            has_python = True
            if site is None and function.kind == "user":
                site = Frame(function.file, _checked(line), function.name)
            elif site is None and library is None and function.kind == "library":
                library = Frame(function.file, _checked(line), function.name)
        if phase == "forward" and function.phase == "backward":
            phase, traits = "backward", traits | {"recomputed"}
        phase, category = phase or function.phase, category or function.category
        if function.traits:
            traits |= function.traits
    if phase is None and has_python and "loss" in traits:  # often computed outside any module
        phase = "forward"
    return Stack(site, library, phase, category, traits, has_python, is_empty=False)


def _checked(line: object) -> int:
    return line if isinstance(line, int) and 0 <= line < 1 << 31 else 0


@lru_cache(maxsize=_MAX_CACHED)
def _read_function(file: str, name: str) -> _Function:
    file, name = _printable(file[-_MAX_TEXT:]), _printable(name[:_MAX_TEXT])
    if _NATIVE_FILE.search(file):
        kind = "native"
    else:
        file = os.path.normpath(file)
        kind = "framework" if is_framework(file) else "user" if is_users(file) else "library"
    text = file.replace("\\", "/").replace(" ", "_") + " " + name

    def matches(patterns: dict[str, str]) -> list[str]:
        return [key for key, pattern in patterns.items() if re.search(pattern, text)]

    phase, category = (next(iter(matches(each)), None) for each in (_PHASES, _CATEGORIES))
    return _Function(kind, file, name, phase, category, frozenset(matches(_TRAITS)))


def _printable(text: str) -> str:
    return text if text.isprintable() else "".join(x if x.isprintable() else "?" for x in text)
