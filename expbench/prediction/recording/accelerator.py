"""Making fake CPU tensors take the kernels and the autocast rules that a GPU's would."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from expbench.compat.autocast import cuda_autocast_on_cpu
from expbench.compat.weightless import attention_kernel, replacing_kernels
from expbench.models.nested import map_tensors

# CUDA's autocast runs these in fp32, and the CPU's leaves them alone: see torch.amp's reference.
_IN_FP32 = (
    *("layer_norm", "group_norm", "rms_norm", "softmax.int", "log_softmax.int", "softplus"),
    *("exp", "expm1", "log", "log2", "log10", "log1p", "logsumexp", "rsqrt", "reciprocal"),
    *("pow.Tensor_Scalar", "pow.Tensor_Tensor", "cosine_similarity"),
    *(f"upsample_{mode}" for mode in ("nearest1d", "nearest2d", "nearest3d", "bicubic2d")),
    *(f"upsample_{mode}" for mode in ("linear1d", "bilinear2d", "trilinear3d")),
)
_TAKE_A_DTYPE = ("softmax.int", "log_softmax.int")
_ACCUMULATE_IN_FP32 = ("sum", "sum.dim_IntList", "cumsum", "linalg_vector_norm")
# The CPU's runs these in fp32, and CUDA's does not. Its cross_entropy casts only after the softmax.
_NOT_CAST = (
    *("cross_entropy_loss", "reflection_pad1d", "reflection_pad2d"),
    *("replication_pad1d", "replication_pad2d", "replication_pad3d"),
    *("avg_pool3d", "max_pool3d", "adaptive_avg_pool3d", "adaptive_max_pool3d"),
)
_MAX_FLASH_WIDTH = 256


@contextmanager
def gpu_kernels(attention: str) -> Iterator[None]:
    """`attention` is the value of train.attention."""
    fused: dict[str, Callable[..., Tensor]] = {
        "scaled_dot_product_attention": partial(_attention, attention),
        "rms_norm": _rms_norm,
        "dropout": _dropout,
    }
    autocast: dict[str, Callable[..., Any]] = {
        **{name: partial(_in_fp32, name) for name in _IN_FP32},
        **{name: partial(_accumulate_in_fp32, name) for name in _ACCUMULATE_IN_FP32},
        **dict.fromkeys(_NOT_CAST, torch.library.fallthrough_kernel),
        "einsum": partial(_cast_and_call, torch.ops.aten.einsum.default, None),
    }
    with (
        cuda_autocast_on_cpu(),
        replacing_kernels("AutogradCPU", fused),
        replacing_kernels("AutocastCPU", autocast),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    ):
        yield


def _attention(
    chosen: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The choice of scaled_dot_product_attention. cuDNN's kernel is taken to be like flash's."""
    inputs, is_half = (query, key, value), query.element_size() == 2
    switches = torch.backends.cuda  # which sdpa_kernel sets
    if chosen == "auto" and not (switches.flash_sdp_enabled() or switches.cudnn_sdp_enabled()):
        chosen = "efficient" if switches.mem_efficient_sdp_enabled() else "math"
    can_fuse = chosen != "math" and query.ndim == 4 and query.element_size() <= 4
    fits_flash = is_half and attn_mask is None and query.shape[-1] <= _MAX_FLASH_WIDTH
    has_one_width = query.shape[-1] == value.shape[-1]  # latent attention's values are narrower
    if can_fuse and fits_flash and has_one_width and chosen != "efficient":
        return attention_kernel("flash", *inputs, dropout_p, is_causal, scale=scale)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    if can_fuse and query.shape[1] == key.shape[1]:
        bias = None if attn_mask is None else attn_mask.expand(*query.shape[:-1], key.shape[-2])
        return attention_kernel("efficient", *inputs, bias, True, dropout_p, is_causal, scale=scale)
    return attention_kernel(
        "math", *inputs, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _rms_norm(
    hidden: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """CUDA's fused kernel is that of layer_norm, with the same traffic and saved tensors."""
    return torch.native_layer_norm(hidden, shape, weight, None, eps or 0.0)[0]


def _dropout(hidden: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(hidden, p, train)[0] if train and p else hidden


def _operator(name: str) -> Callable[..., Any]:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _accumulate_in_fp32(
    name: str, hidden: Tensor, *args: Any, dtype: torch.dtype | None = None
) -> Tensor:
    if dtype is None and hidden.dtype in (torch.float16, torch.bfloat16):
        dtype = torch.float32
    with torch.autocast("cpu", enabled=False):
        return _operator(name)(hidden, *args, dtype=dtype)


def _in_fp32(name: str, *args: Any, **kwargs: Any) -> Any:
    operator = _operator(name)
    if name in _TAKE_A_DTYPE and len(args) > 2 and args[2] is not None:
        with torch.autocast("cpu", enabled=False):
            return operator(*args)
    return _cast_and_call(operator, torch.float32, *args, **kwargs)


def _cast_and_call(
    operator: Callable[..., Any], dtype: torch.dtype | None, *args: Any, **kwargs: Any
) -> Any:
    target = dtype or torch.get_autocast_dtype("cpu")
    with torch.autocast("cpu", enabled=False):
        cast = map_tensors(lambda x: x.to(target) if x.is_floating_point() else x, args)
        return operator(*cast, **kwargs)
