"""A gradient scaler for models that are spread over ranks."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from expbench.parallel.parameters import local_part


class AgreeingScaler(torch.amp.GradScaler):
    """For ranks that hold different gradients: an overflow on any makes all skip the update."""

    def _unscale_grads_(
        self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        by_dtype = defaultdict(list)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_dtype[parameter.grad.dtype].append(local_part(parameter.grad))
        for gradients in by_dtype.values():
            torch._amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, inv_scale)
        dist.all_reduce(found_inf, dist.ReduceOp.MAX)
        return {found_inf.device: found_inf}
