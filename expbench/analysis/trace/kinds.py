"""What an event stands for, under the category names of old and new Kineto alike."""

import re
from enum import Enum, auto

_CATEGORIES = {
    "operator": "cpu_op",
    "runtime": "cuda_runtime",
    "cuda_driver": "cuda_runtime",
    "xpu_runtime": "cuda_runtime",
    "memcpy": "gpu_memcpy",
    "memset": "gpu_memcpy",
    "gpu_memset": "gpu_memcpy",
}
_COMM_KERNEL = re.compile(r"(void )?([nr]ccl|msccl|oneccl)", re.IGNORECASE)
# Their own time, outside the operators that they call, is spent waiting or in bookkeeping.
_NOT_WORK = ("c10d::", "_c10d_functional", "record_param_comms", "FSDP::", "autograd::engine::")
_COMPILED = re.compile(r"Compiled(Function|FxGraph)|Torch-Compiled")
_LIKE_AN_OPERATOR = re.compile(r"\w::\w|Backward\d+$")


class Kind(Enum):
    KERNEL = auto()
    COMM_KERNEL = auto()
    COPY = auto()
    LAUNCH = auto()
    OPERATOR = auto()
    GLOO = auto()
    STEP = auto()
    RANGE = auto()  # on the host, and no work in itself
    OTHER = auto()


def kind_of(category: str, name: str, has_annotations: bool) -> Kind:
    """Old traces file annotations as operators, so there only the name tells them apart."""
    category = _CATEGORIES.get(category.lower(), category.lower())
    if category == "kernel":
        return Kind.COMM_KERNEL if _COMM_KERNEL.match(name) else Kind.KERNEL
    if category not in ("cpu_op", "user_annotation", ""):
        return {"gpu_memcpy": Kind.COPY, "cuda_runtime": Kind.LAUNCH}.get(category, Kind.OTHER)
    if name.startswith("gloo:"):
        return Kind.GLOO
    if name.startswith("ProfilerStep#"):
        return Kind.STEP
    is_operator = category == "cpu_op" if has_annotations else _LIKE_AN_OPERATOR.search(name)
    if _COMPILED.search(name) or (is_operator and not name.startswith(_NOT_WORK)):
        return Kind.OPERATOR
    return Kind.RANGE
