"""The config's names for floating-point types."""

import torch

from expbench.config.schema import Parallelism

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def mixed_dtypes(options: Parallelism) -> tuple[torch.dtype | None, torch.dtype | None]:
    """The dtypes to gather parameters in and to reduce gradients in. None means no cast."""
    if not options.shards_parameters:
        return None, None
    gather = DTYPES.get(options.param_dtype or "")
    return gather, DTYPES.get(options.reduce_dtype or "", gather)
