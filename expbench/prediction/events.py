"""A recorded step. It holds no times, so one recording serves any hardware and any world size."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from expbench.formulas import Matmul

LOSS = "(loss)"  # the name of the last segment, which is outside the model


class Unmodelled(Exception):
    """The job may well run, but it cannot be predicted. The message says why."""


class MatmulCall(NamedTuple):
    """A Matmul, with the dtype that it runs in."""

    batch: float
    rows: float
    columns: float
    depth: float
    dtype: str

    @property
    def flops(self) -> float:
        return Matmul(self.batch, self.rows, self.columns, self.depth).flops


class AttentionCall(NamedTuple):
    heads: int  # over the whole batch
    queries: int
    keys: int
    width: float
    is_causal: bool
    is_backward: bool
    dtype: str
    key_value_bytes: int
    ring: int = 1  # the ranks of ring attention, each of which has as many keys again


class CollectiveCall(NamedTuple):
    op: str
    axis: str
    bytes: int  # of the whole buffer


@dataclass(slots=True)
class Operator:
    """One with no `work` is bound by memory, and one that also touches nothing is a view."""

    name: str
    reads: dict[int, int] = field(default_factory=dict)  # bytes, by the number of their storage
    writes: dict[int, int] = field(default_factory=dict)
    work: MatmulCall | AttentionCall | CollectiveCall | None = None
    launches: int = 1
    dispatches: int = 0  # how often Python handled an operator on the way to this one
    synchronizes: bool = False
    is_opaque: bool = False
    call: int = 0  # a hash of all but its inputs' storages; 0 if it draws random numbers

    @property
    def bytes(self) -> int:
        return sum(self.reads.values()) + sum(self.writes.values())


class Allocation(NamedTuple):
    storage: int
    bytes: int  # negative if it is freed
    category: str  # activations or temporary


class Gradient(NamedTuple):
    """A parameter's gradient is complete. It was allocated as a temporary."""

    parameter: int  # its index in the segment


Event = Operator | Allocation | Gradient


@dataclass(frozen=True, eq=False)
class Parameter:
    """A rank's part of a parameter after tp and ep, and before any data-parallel sharding."""

    name: str
    elements: int
    itemsize: int  # as it is stored
    used_itemsize: int  # as forward uses it, which is also that of its gradient
    trains: bool
    is_expert: bool = False
    is_float8: bool = False
    is_shared: bool = False  # it has several names

    @property
    def bytes(self) -> int:
        return self.elements * self.itemsize

    @property
    def used_bytes(self) -> int:
        return self.elements * self.used_itemsize


@dataclass(eq=False)
class Segment:
    """A block or a layer with what follows it, up to the next. Like ones share their events."""

    name: str
    is_block: bool = False
    parameters: list[Parameter] = field(default_factory=list)
    received_bytes: int = 0
    forward: list[Event] = field(default_factory=list)
    backward: list[Event] = field(default_factory=list)
    cached_bytes: int = 0  # freed when the whole forward ends, as autocast's copies of weights are
    flops: float = 0  # as MFU counts them


@dataclass(frozen=True)
class Update:
    """The optimizers' step for `parameters` tensors with `elements` values in all."""

    events: Sequence[Event] = ()
    parameters: int = 1
    elements: int = 1
    state_bytes: int = 0


@dataclass(frozen=True, eq=False)
class Recording:
    segments: list[Segment]
    update: Update
    batch_bytes: int
    buffer_bytes: int
    tokens_per_sample: float | None
    compute_dtype: str
    knows_flops: bool
    has_own_step: bool
    caveats: list[str]
    keeps_gradients: bool = False  # the last step's are freed only just before backward
    syncs_every_microbatch: bool = False  # DDP accumulates without no_sync
    skips_sync: bool = False  # FSDP accumulates whole gradients, and reduces only the last time
    never_frees_gradients: bool = False  # zero_grad(set_to_none=False)
    typical: "Recording | None" = None  # if random numbers choose the work; this is the heaviest
