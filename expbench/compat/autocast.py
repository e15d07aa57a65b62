"""Making autocast that names CUDA act on CPU tensors, which stand for a GPU's in a prediction."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock
from weakref import WeakSet

import torch
from torch.amp import autocast_mode

_CUDA_DEFAULT = torch.float16
# Without a GPU, torch's constructor forgets that it was asked to enable CUDA's autocast.
_remember_enabled: WeakSet[torch.autocast] = WeakSet()


@contextmanager
def cuda_autocast_on_cpu(on_guess: Callable[[], None] = lambda: None) -> Iterator[None]:
    """CUDA and the CPU share one autocast state, with CUDA's default dtype. It may be nested.

    An object that was made earlier on a machine with no GPU is taken to be enabled if it names
    another dtype than the default. `on_guess` is called when one is entered.
    """
    construct, enter = torch.autocast.__init__, torch.autocast.__enter__
    is_enabled, set_enabled = torch.is_autocast_enabled, torch.set_autocast_enabled
    get_dtype, set_dtype = torch.get_autocast_dtype, torch.set_autocast_dtype
    cast = autocast_mode._cast

    def construct_as_asked(
        self: Any,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        is_shared = device_type in ("cuda", "cpu")
        construct(self, device_type, dtype, enabled and not is_shared, cache_enabled)
        if is_shared:
            self._enabled = enabled
            _remember_enabled.add(self)

    def enter_as_asked(self: Any) -> Any:
        was_enabled = self._enabled
        if self.device != "cuda" or was_enabled or self in _remember_enabled:
            return enter(self)
        if not torch.backends.cuda.is_built() or not torch._C._cuda_getDeviceCount():
            on_guess()
            self._enabled = self.fast_dtype != _CUDA_DEFAULT
        try:
            return enter(self)
        finally:
            self._enabled = was_enabled

    def set_shared_enabled(*args: Any) -> None:
        set_enabled(_shared(args[0] if len(args) == 2 else "cuda"), args[-1])

    functions: dict[str, Any] = {
        "is_autocast_enabled": lambda device_type="cuda": is_enabled(_shared(device_type)),
        "set_autocast_enabled": set_shared_enabled,
        "get_autocast_dtype": lambda device_type: get_dtype(_shared(device_type)),
        "set_autocast_dtype": lambda device_type, dtype: set_dtype(_shared(device_type), dtype),
        "get_autocast_gpu_dtype": lambda: get_dtype("cpu"),
        "set_autocast_gpu_dtype": lambda dtype: set_dtype("cpu", dtype),
    }
    with (
        mock.patch.multiple(torch, **functions),
        mock.patch.multiple(torch.autocast, __init__=construct_as_asked, __enter__=enter_as_asked),
        mock.patch.object(
            autocast_mode, "_cast", lambda value, device, dtype: cast(value, _shared(device), dtype)
        ),
        ExitStack() as stack,
    ):
        if not is_enabled("cpu"):
            stack.callback(set_dtype, "cpu", get_dtype("cpu"))
            set_dtype("cpu", _CUDA_DEFAULT)
        yield


def _shared(device_type: str) -> str:
    return "cpu" if device_type == "cuda" else device_type
