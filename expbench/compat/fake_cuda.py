"""What torch says about its GPUs, on a machine without any."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist

_DO_NOTHING = """
    init _lazy_init set_device set_device_index set_device_idx set_stream synchronize empty_cache
    ipc_collect reset_peak_memory_stats reset_max_memory_allocated reset_accumulated_memory_stats
    set_per_process_memory_fraction set_rng_state set_rng_state_all set_sync_debug_mode
    manual_seed manual_seed_all
"""
_ARE_ZERO = """
    current_device current_device_index current_device_idx initial_seed utilization
    memory_allocated max_memory_allocated memory_reserved max_memory_reserved
"""
_CUDA_VERSION, _MULTIPROCESSORS = "12.8", 132
_GRAPHS = "A CUDA graph that the script captures itself is not modelled."


class _Inert:
    """A stream, an event or a context. Each of its methods does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _returning(
            {"elapsed_time": 1.0, "query": True, "is_capturing": False}.get(name, self)
        )

    def __enter__(self) -> "_Inert":
        return self

    def __exit__(self, *error: object) -> None:
        pass


def fake_cuda_queries(gpu: Any, count: Callable[[], int], stop: Callable[[str], NoReturn]) -> None:
    """`gpu` has a name, a capability and memory_bytes."""
    properties = SimpleNamespace(
        name=gpu.name,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        total_memory=gpu.memory_bytes,
        multi_processor_count=_MULTIPROCESSORS,
    )
    answers = {
        **dict.fromkeys(_DO_NOTHING.split()),
        **dict.fromkeys(_ARE_ZERO.split(), 0),
        **dict.fromkeys(("is_available", "is_bf16_supported", "is_tf32_supported"), True),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), _Inert()),
        "is_current_stream_capturing": False,
        "current_accelerator": torch.device("cuda"),
        "get_device_name": gpu.name,
        "get_device_capability": gpu.capability,
        "get_device_properties": properties,
        "mem_get_info": (gpu.memory_bytes, gpu.memory_bytes),
        "memory_stats": defaultdict(int),
        "memory_summary": "",
        "get_rng_state": torch.get_rng_state(),
        "get_rng_state_all": [],
    }
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.accelerator):
        vars(module).update({x: _returning(answers[x]) for x in answers if hasattr(module, x)})
    for module in (torch.cuda, torch.accelerator):
        vars(module)["device_count"] = partial(count)
    for name in ("Stream", "Event", "device", "device_of"):
        setattr(torch.cuda, name, type(name, (_Inert,), {}))
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, _returning(None))
    torch.cuda.CUDAGraph.__new__ = lambda *args, **kwargs: stop(_GRAPHS)  # type: ignore[method-assign]
    torch.version.cuda = torch.version.cuda or _CUDA_VERSION
    dist.is_nccl_available = _returning(True)
    torch.set_default_device = torch.Tensor.record_stream = _returning(None)  # type: ignore[method-assign]
    _make_generators_on_cpu()


def _make_generators_on_cpu() -> None:
    class AnyGenerator(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, torch._C.Generator)

        def __call__(cls, device: Any = "cpu") -> Any:
            return torch._C.Generator("cpu")

    vars(torch)["Generator"] = AnyGenerator("Generator", (), {})


def _returning(value: object) -> Any:
    return lambda *args, **kwargs: value
