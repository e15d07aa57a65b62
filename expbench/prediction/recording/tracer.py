"""A dispatch mode that runs operators on fake tensors, and notes each one and its allocations.

Small tensors that depend on no weight, such as masks and positions, keep their values, so that the
model can branch on them.
"""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from expbench.compat.dispatch import (
    TorchDispatchMode,
    is_in_backward,
    is_in_checkpoint,
    is_recomputing,
    named_arguments,
    written_arguments,
)
from expbench.compat.fake_outputs import FakeOutputs
from expbench.compat.groups import group_of_collective
from expbench.compat.weightless import NEEDS_VALUES, FakeTensor, FakeTensorMode, active_fake_mode
from expbench.formulas import FusedAttention
from expbench.measure.meters.operators import operator_flops, operator_work
from expbench.measure.meters.replay import Replay
from expbench.prediction import caveats
from expbench.prediction.events import (
    Allocation,
    CollectiveCall,
    Operator,
    Unmodelled,
)
from expbench.prediction.recording import operators
from expbench.prediction.recording.segments import SegmentLog

_MAX_KNOWN_ELEMENTS = 2**22
_META = torch.device("meta")
# Below autograd, as inside a subclass, these arrive whole, and would pass for views.
_MAY_COPY = ("contiguous", "reshape", "flatten", "to", "pad")
_SELECTS = ("index", "masked_select")
_OPS = {"allreduce": "all_reduce", "allgather": "all_gather", "reducescatter": "reduce_scatter"}
_OPS |= {"alltoall": "all_to_all", "broadcast": "broadcast"}


class Tracer(TorchDispatchMode):
    supports_higher_order_operators = True  # so that one can be named

    def __init__(self, log: SegmentLog, axes: Mapping[tuple[int, ...], str], ring: int) -> None:
        """`axes` names each group by its ranks. `ring` is the size of ring attention's group."""
        super().__init__()
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._fake_outputs = FakeOutputs(self.fake_mode)
        self.log, self._axes, self._ring = log, axes, ring
        self.is_selective = False
        self.guessed_values = self.is_uneven = False
        self.opaque: set[str] = set()
        self.shapeless: set[str] = set()  # operators of which only the FLOPs are known
        self.executed_flops, self.replay = 0, Replay()
        self._numbers, self._storages = count(), dict[int, int]()
        self._overwritten: set[int] = set()  # real storages whose values are no longer known
        self._dispatches, self._is_paused = 0, False

    def number_of(self, tensor: Tensor) -> int:
        """A number for the tensor's storage. Unlike an address, it is never used again."""
        if tensor.layout != torch.strided:
            raise Unmodelled(caveats.SPARSE)
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._storages:
            self._storages[key] = next(self._numbers)
            weakref.finalize(storage, self._storages.pop, key)
        return self._storages[key]

    def knows(self, tensor: Tensor) -> bool:
        is_real = not (isinstance(tensor, FakeTensor) or tensor.is_meta)
        return is_real and self.number_of(tensor) not in self._overwritten

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """For making real tensors that the job itself would not make."""
        self._is_paused = True
        yield
        self._is_paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "overloadpacket"):
            raise Unmodelled(caveats.higher_order(func.name()))
        # DTensor works out its shapes under a fake mode of its own.
        if self._is_paused or active_fake_mode() or func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if any(kind not in (FakeTensor, Tensor) for kind in types):
            self._dispatches += 1
            return NotImplemented  # the subclass then dispatches on the tensors inside it
        if func.overloadpacket.__name__ in _MAY_COPY:
            with self:
                return func.decompose(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        if any(map(_is_meta, inputs)) or kwargs.get("device") == _META:
            if len({each.is_meta for each in inputs if each.ndim}) > 1:
                raise Unmodelled(caveats.OUTSIDE_WEIGHTS)
            return func(*args, **kwargs)
        known = set(map(self.number_of, inputs))
        group = group_of_collective(func, args)
        output = self._run(func, args, kwargs, inputs, group)
        self._note(func, args, kwargs, inputs, known, output, group)
        if not is_in_backward():
            self.replay.note(func, args, kwargs, output)
        return output

    def _run(
        self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor], group: Any | None
    ) -> Any:
        name = func.overloadpacket.__name__
        if func.is_view:
            is_fake = all(isinstance(each, FakeTensor) for each in inputs)
            return self._fake(func, args, kwargs, inputs) if is_fake else func(*args, **kwargs)
        if name in ("wait_tensor", "_wrap_tensor_autograd"):
            return args[0]
        has_values = all(map(self.knows, inputs))
        if has_values and group and name == "all_to_all_single" and not args[0].is_floating_point():
            return torch.cat([args[0].chunk(group.size())[0]] * group.size())  # the peers are alike
        if has_values and not group and name.endswith("_"):
            return func(*args, **kwargs)
        try:
            output = self._fake(func, args, kwargs, inputs)
        except NEEDS_VALUES:
            if has_values:
                return func(*args, **kwargs)
            if name in _SELECTS and all(map(self.knows, inputs[1:])):
                return self._select(name, *args)
            return self._guess(func, inputs[0])
        is_small = all(each.numel() <= _MAX_KNOWN_ELEMENTS for each in _tensors(output))
        return func(*args, **kwargs) if has_values and is_small and not group else output

    def _fake(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        def compute() -> Any:
            with self.fake_mode:
                return func(*args, **kwargs)

        kinds = tuple(map(type, inputs))  # only a fake input can share its storage with the output
        call = operators.call_key(func, args, kwargs), kinds, torch.get_default_dtype()
        return self._fake_outputs.run(func, call, inputs, compute)

    def _select(self, name: str, tensor: Tensor, selection: Any) -> Tensor:
        """The elements of an unknown tensor that known masks choose, as a loss chooses labels."""
        if name == "masked_select":
            shape = torch.broadcast_shapes(tensor.shape, selection.shape)
            count = int(selection.expand(shape).sum())
            with self.fake_mode:
                return torch.empty(count, dtype=tensor.dtype)
        indices: list[Tensor | None] = []
        for index in selection:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            indices += index.nonzero().unbind(1) if is_mask else [index]
        with self.fake_mode:
            return torch.ops.aten.index.Tensor(tensor, indices)

    def _guess(self, func: Any, tensor: Tensor) -> float | bool:
        """A number is usually read to be logged, and a truth value to check for a fault."""
        is_item = func.overloadpacket.__name__ == "_local_scalar_dense"
        if not (is_item and (tensor.is_floating_point() or tensor.dtype == torch.bool)):
            raise Unmodelled(caveats.needs_values(str(func.overloadpacket)))
        self.guessed_values = True
        return 1.0 if tensor.is_floating_point() else False

    def _note(
        self,
        func: Any,
        args: Any,
        kwargs: Any,
        inputs: list[Tensor],
        known: set[int],
        output: Any,
        group: dist.ProcessGroup | None,
    ) -> None:
        name, arguments = func.overloadpacket.__name__, named_arguments(func, args) | kwargs
        changed = _tensors([arguments.get(each) for each in written_arguments(func)])
        if changed and (group or not all(map(self.knows, inputs))):
            self._overwritten.update(map(self.number_of, changed))
        is_alias = func.is_view or changed
        made = [] if is_alias else [x for x in _tensors(output) if self.number_of(x) not in known]
        for tensor in made:
            self._allocate(tensor)
        self.log.use(known)

        is_watched = self.is_selective and is_in_checkpoint()  # by a dispatch mode of its own
        operator = Operator(name, dispatches=self._dispatches + is_watched)
        self._dispatches = 0
        if not (func.is_view or operators.launches_nothing(name)):
            outputs = [*changed, *made]
            read, written = operators.traffic(name, inputs, outputs)
            operator.reads = self._by_storage(inputs, read)
            operator.writes = self._by_storage(outputs, written)
            operator.call = operators.call_hash(func, args, kwargs)
            operator.synchronizes = self.log.is_step and _waits_for_values(name, inputs)
        if group:
            operator.work = self._collective(name, inputs, output, group)
        elif shaped := operator_work(func.overloadpacket, args, output):
            operator.work = operators.work_of(shaped, arguments, inputs, self._ring)
            self._count(shaped.flops * (self._ring if isinstance(shaped, FusedAttention) else 1))
        elif flops := operator_flops(func.overloadpacket, args, kwargs, output):
            operator.work = operators.matmul_of_size(flops, inputs + made)
            self.shapeless.add(str(func.overloadpacket))
            self._count(flops)
        elif flops is None:
            operator.is_opaque = True
            self.opaque.add(str(func.overloadpacket))
        self.log.add(operator)

    def _count(self, flops: int) -> None:
        if not is_recomputing():
            self.executed_flops += flops
            self.log.count_flops(flops)

    def _by_storage(self, tensors: list[Tensor], sizes: list[int]) -> dict[int, int]:
        total: dict[int, int] = {}
        for tensor, size in zip(tensors, sizes, strict=True):
            number, whole = self.number_of(tensor), tensor.untyped_storage().nbytes()
            total[number] = min(whole, total.get(number, 0) + size)
        return {number: size for number, size in total.items() if size}

    def _allocate(self, tensor: Tensor) -> None:
        storage, is_kept = tensor.untyped_storage(), self.log.is_step and not is_in_backward()
        number, size = self.number_of(tensor), storage.nbytes()
        category = "activations" if is_kept else "temporary"
        self.log.add(Allocation(number, size, category))
        weakref.finalize(storage, self.log.free, Allocation(number, -size, category))

    def _collective(
        self, name: str, inputs: list[Tensor], output: Any, group: dist.ProcessGroup
    ) -> CollectiveCall | None:
        op = next((_OPS[each] for each in _OPS if each in name.replace("_", "")), None)
        axis = self._axes.get(tuple(dist.get_process_group_ranks(group)))
        if not (op and axis):
            return None
        sent, received = (
            max((x.nbytes for x in _tensors(each)), default=0) for each in (inputs, output)
        )
        self.is_uneven |= op == "all_to_all" and sent != received
        return CollectiveCall(op, axis, max(sent, received))


def _waits_for_values(name: str, inputs: list[Tensor]) -> bool:
    has_mask = name in _SELECTS and any(each.dtype == torch.bool for each in inputs[1:])
    return has_mask or name in ("_local_scalar_dense", "nonzero")


def _is_meta(tensor: Tensor) -> bool:
    return not isinstance(tensor, FakeTensor) and tensor.is_meta  # asking a fake one is slow


def _tensors(nested: Any) -> list[Tensor]:
    """An operator's arguments have no other containers, and pytree takes far longer."""
    if isinstance(nested, Tensor):
        return [nested]
    if isinstance(nested, dict):
        nested = list(nested.values())
    if isinstance(nested, list | tuple):
        return [tensor for each in nested for tensor in _tensors(each)]
    return []
