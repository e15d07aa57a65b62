"""Bucketed gradient averaging for ranks that hold only a part of the model, or master weights.

torch's DistributedDataParallel takes no DTensors, has one process group and keeps gradients in the
weights' dtype, and most pipeline schedules break it. As there, and in Megatron-LM, a bucket's
all-reduce overlaps backward.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from expbench.models.workload import WorkloadError
from expbench.train.parallel.dtypes import at_least_fp32
from expbench.train.parallel.gradients import sum_partial_gradients
from expbench.train.parallel.parameters import local_part, shaped_like

GroupOf = Callable[[nn.Parameter], dist.ProcessGroup]  # the ranks that hold the same values


class _Bucket:
    def __init__(
        self, parameters: list[nn.Parameter], group: dist.ProcessGroup, dtype: torch.dtype
    ) -> None:
        self.parameters, self.group = parameters, group
        parts = list(map(local_part, parameters))
        self.flat = parts[0].new_zeros(sum(map(torch.numel, parts)), dtype=dtype)
        views = self.flat.split(list(map(torch.numel, parts)))
        self._gradients = {
            p: shaped_like(p, view) for p, view in zip(parameters, views, strict=True)
        }
        self._unused: list[nn.Parameter] = []
        for parameter in parameters:
            if parameter.dtype != dtype:
                parameter.grad_dtype = None  # autograd then adds a 16-bit gradient to a wider one

    def take(self, parameter: nn.Parameter) -> None:
        """Moves a gradient into the bucket, where later microbatches then accumulate."""
        found, own = parameter.grad, self._gradients[parameter]
        if found is None:
            local_part(own).zero_()
            self._unused.append(parameter)
        elif getattr(found, "placements", None) != getattr(own, "placements", None):
            # A partial sum, which is reduced over tp once the last one has been added.
            parameter.grad = found.to(own.dtype)
            return
        elif found is not own:
            local_part(own).copy_(local_part(found))
        parameter.grad = own

    def start(self, dtype: torch.dtype | None) -> None:
        sum_partial_gradients(self.parameters)
        for parameter in self.parameters:
            self.take(parameter)
        if self.group.size() > 1:
            self._sent = self.flat.div_(self.group.size()).to(dtype)
            self._work = dist.all_reduce(self._sent, group=self.group, async_op=True)

    def finish(self) -> None:
        if self.group.size() > 1:
            self._work.wait()
            if self._sent is not self.flat:
                self.flat.copy_(self._sent)
            del self._sent, self._work
        for parameter in self._unused:  # the optimizer must skip what no rank used
            if not local_part(self._gradients[parameter]).any():
                parameter.grad = None
        self._unused.clear()


class GradientBuckets:
    def __init__(
        self,
        parts: Sequence[nn.Module],
        group_of: GroupOf,
        microbatches: int,
        cap_bytes: float,
        dtype: torch.dtype | None,
        in_fp32: bool = False,
    ) -> None:
        """`parts` are the model, or this rank's stages. `dtype` compresses what is sent.

        With `in_fp32`, all gradients add up in fp32, even those that no other rank shares.
        """
        uses = Counter(p for part in parts for p in part.parameters() if p.requires_grad)
        shared = [p for p in reversed(uses) if in_fp32 or group_of(p).size() > 1]
        self._buckets = list(_fill(shared, group_of, cap_bytes, in_fp32))
        self._dtype = dtype
        # A parameter gets a gradient from each microbatch, in each stage that uses it.
        self._gradients_per_step = {p: uses[p] * microbatches for p in shared}
        self._gradients_received = Counter[nn.Parameter]()  # so far in this step
        # How many of a bucket's parameters have had their last gradient of this step.
        self._params_with_grad_ready = Counter[_Bucket]()
        self._buckets_started = 0  # their all-reduces are under way
        for bucket in self._buckets:
            for parameter in bucket.parameters:
                parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, bucket))

    def sizes(self) -> list[int]:
        return [bucket.flat.nbytes for bucket in self._buckets]

    def finish(self) -> None:
        """Also starts the buckets with an unused weight, and those of zero-bubble schedules.

        Those schedules set gradients without calling hooks.
        """
        for bucket in self._buckets[self._buckets_started :]:
            bucket.start(self._dtype)
        for bucket in self._buckets:
            bucket.finish()
        self._buckets_started = 0
        self._gradients_received.clear()
        self._params_with_grad_ready.clear()

    def _on_gradient(self, bucket: _Bucket, parameter: nn.Parameter) -> None:
        self._gradients_received[parameter] += 1
        outstanding = self._gradients_per_step[parameter] - self._gradients_received[parameter]
        if outstanding < 0:
            raise WorkloadError(
                "A weight got two gradients in one backward, as under a reentrant checkpoint: "
                "pass use_reentrant=False, or use parallelism.data=fsdp."
            )
        bucket.take(parameter)
        if outstanding == 0:
            self._params_with_grad_ready[bucket] += 1
        for following in self._buckets[self._buckets_started :]:  # in the same order on every rank
            if self._params_with_grad_ready[following] < len(following.parameters):
                break
            following.start(self._dtype)
            self._buckets_started += 1


def _fill(
    parameters: list[nn.Parameter], group_of: GroupOf, cap: float, in_fp32: bool
) -> Iterator[_Bucket]:
    """As in DDP, a bucket is closed by the parameter that takes it to the cap."""
    filling: dict[tuple[dist.ProcessGroup, torch.dtype], list[nn.Parameter]] = {}
    sizes = Counter[object]()
    for parameter in parameters:
        dtype = at_least_fp32(parameter.dtype) if in_fp32 else parameter.dtype
        kind = group_of(parameter), dtype
        filling.setdefault(kind, []).append(parameter)
        sizes[kind] += local_part(parameter).numel() * dtype.itemsize
        if sizes[kind] >= cap:
            yield _Bucket(filling.pop(kind), *kind)
            del sizes[kind]
    for kind, rest in filling.items():
        yield _Bucket(rest, *kind)
