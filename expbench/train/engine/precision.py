"""The dtypes that the step stores and computes in, and the kernels that it may use."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from expbench.compat.scaler import DistributedGradScaler
from expbench.config.schema import Job
from expbench.models.nested import map_tensors
from expbench.train.parallel.dtypes import DTYPES

# Under float8, what is not a converted linear layer runs in bf16.
AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16, "float8": torch.bfloat16}
ATTENTION_BACKENDS = {
    "math": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


def storage_dtype(job: Job) -> torch.dtype | None:
    """The dtype that pure_bf16 or pure_fp16 casts the model and its inputs to."""
    if job.train.master_weights and job.parallelism.shards_parameters:
        return torch.float32  # FSDP's shards are the master copy, whatever the model was built in
    return DTYPES.get(job.train.weights_dtype or "")


def cast_floats(model: nn.Module, dtype: torch.dtype, only_frozen: bool = False) -> None:
    """`Module.to(dtype)` would also cast complex buffers, such as rotary tables, to real ones."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and not (only_frozen and tensor.requires_grad):
            tensor.data = tensor.data.to(dtype)


def autocast(job: Job, cache_enabled: bool = True) -> AbstractContextManager[Any]:
    if (dtype := AUTOCAST.get(job.train.precision)) is None:
        return nullcontext()
    return torch.autocast(job.device, dtype, cache_enabled=cache_enabled)


def compute_dtype(job: Job, model: nn.Module) -> str:
    """The dtype of matrix multiplications, which determines the device's peak FLOPS."""
    if job.train.precision in AUTOCAST:
        return job.train.precision
    name = job.parallelism.param_dtype if job.parallelism.shards_parameters else None
    if name is None:
        elements = Counter[torch.dtype]()
        for parameter in model.parameters():
            elements[parameter.dtype] += parameter.numel()
        dtype = max(elements, key=lambda dtype: elements[dtype], default=torch.float32)
        name = next((name for name in DTYPES if DTYPES[name] == dtype), str(dtype))
    return "tf32" if name == "fp32" and job.train.tf32 and job.device != "cpu" else name


def gradient_scaler(job: Job, model: nn.Module, device: torch.device) -> torch.amp.GradScaler:
    """A scaler, enabled for fp16 compute with fp32 gradients. It cannot unscale fp16 ones."""
    trained = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    enabled = (
        job.train.mode == "full"
        and job.train.optimizer != "none"
        and compute_dtype(job, model) == "fp16"
        and (job.has_master_copy or torch.float16 not in trained)
    )
    is_sharded_or_split = job.parallelism.shards_parameters or job.dims.splits_weights
    scaler = (DistributedGradScaler if is_sharded_or_split else torch.amp.GradScaler)(
        job.device, enabled=enabled
    )
    # Initializes the scale, which pipeline stages without a loss would never do.
    scaler.scale(torch.zeros((), device=device))
    return scaler


def place(nested: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    def move(tensor: Tensor) -> Tensor:
        cast = dtype if tensor.is_floating_point() else None
        moved = tensor.detach().to(device, cast, non_blocking=device.type != "cpu")
        return moved.requires_grad_(tensor.requires_grad)

    return map_tensors(move, nested)


def set_tf32(job: Job) -> None:
    """Sets TF32 for matmuls and for cuDNN. torch enables the latter by default, even in fp32."""
    is_on = job.train.tf32 and job.device != "cpu"
    # torch has an old and a new TF32 API. This order makes them agree from any starting state.
    torch.backends.fp32_precision = "none"  # type: ignore[attr-defined]
    torch.set_float32_matmul_precision("high" if is_on else "highest")
    torch.backends.cudnn.allow_tf32 = job.train.convolutions_use_tf32 and job.device == "cuda"
    if job.device == "xpu":
        torch.backends.mkldnn.allow_tf32 = is_on  # type: ignore[assignment]


def any_attention_backend() -> AbstractContextManager[Any]:
    return sdpa_kernel([*ATTENTION_BACKENDS.values(), SDPBackend.OVERRIDEABLE])


def attention_backend(job: Job) -> AbstractContextManager[Any]:
    backend = ATTENTION_BACKENDS.get(job.train.attention)
    return nullcontext() if backend is None else sdpa_kernel(backend)
