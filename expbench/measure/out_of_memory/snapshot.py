"""The snapshot of a process that has run out of memory. diagnose/memory reads it."""

import pickle
import re
import time
import warnings
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from ...compat.allocator import cuda_snapshot
from ...system.errors import requested_bytes, stated_bytes
from ...system.memory import free_heap_bytes, free_host_bytes
from .census import Block, Census
from .lines import Frames, LineTracer

_ACCELERATORS = {"cuda": r"(?i)\b(cuda|hip|cublas|nccl)", "xpu": r"\bXPU\b"}
_ALLOCATED = "{} is allocated by PyTorch"
_ROUNDING_OF_MESSAGES = 0.01


def take_snapshot(error: BaseException, lines: LineTracer) -> bytes:
    message = str(error)
    device = _device_in(message)
    is_host = device.type == "cpu"
    # These come first, since the census takes memory too.
    free_bytes, cached_bytes = (free_host_bytes(), free_heap_bytes()) if is_host else (None, 0)
    frames, stack = _frames_of(error)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about attributes of the tensors that it reads
        census = Census(device)
        facts: dict[str, Any] = {"device": device.type, "is_partial": True}
        with suppress(Exception):  # most likely, memory has run out again
            census.take(frames, stack, lines)
            facts |= {
                "unlisted": {"gradients": census.bucket_bytes()} if is_host else {},
                "cached_bytes": cached_bytes,
                "to_come_bytes": census.bytes_to_come(),
                "world_size": _world_size(),
                "is_sharded": census.is_sharded(),
                "is_partial": False,
            }
    failure = {
        "action": "oom",
        "size": requested_bytes(message) or 0,
        "device_free": free_bytes,
        "stream": 0,
        "time_us": time.time_ns() // 1000,
        "frames": _as_dicts(stack),
    }
    index = device.index or 0
    snapshot: dict[str, Any] = {"device_traces": [[]] * index + [[failure]], "expbench": facts}
    if device.type == "cuda":
        add_allocator(snapshot, cuda_snapshot(), index, census.blocks, message)
    else:
        snapshot["segments"] = [_segment(index, *entry) for entry in census.blocks.items()]
    return pickle.dumps(snapshot, protocol=4)


def add_allocator(
    snapshot: dict[str, Any],
    allocator: dict[str, Any],
    index: int,
    found: dict[int, Block],
    message: str,
) -> None:
    """CUDA's allocator lists every block, and the census says what those that it found are."""
    segments = snapshot["segments"] = [x for x in allocator["segments"] if x["device"] == index]
    held = 0
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] != "inactive":
                held += block["size"]
                if known := found.get(address):
                    block["category"] = known.category
                    block["frames"] = block.get("frames") or _frames_of_block(known)
            address += block["size"]

    snapshot["expbench"]["capacity_bytes"] = _stated_capacity(message)
    traces = allocator["device_traces"]
    history = traces[index] if index < len(traces) else []
    actions = (event["action"] for event in reversed(history))
    if next((action for action in actions if action in ("alloc", "oom")), None) == "oom":
        snapshot["device_traces"][index] = history  # it was being recorded, and says more
        snapshot["external_annotations"] = allocator.get("external_annotations", [])
        return
    at_failure = stated_bytes(message, _ALLOCATED) or 0
    if at_failure > (1 + _ROUNDING_OF_MESSAGES) * held:
        snapshot["expbench"]["unlisted"] = {"unknown": at_failure - held}


def _stated_capacity(message: str) -> int | None:
    """From the message, since a handler may have emptied the allocator's cache by now."""
    free, allocated = (
        stated_bytes(message, "of which {} is free"),
        stated_bytes(message, _ALLOCATED),
    )
    if free is None or allocated is None:
        return None
    capacity = free + allocated + (stated_bytes(message, "{} is reserved") or 0)
    return min(capacity, stated_bytes(message, "{} allowed") or capacity)


def _device_in(message: str) -> torch.device:
    for kind, pattern in _ACCELERATORS.items():
        module = getattr(torch, kind, None)
        if module and re.search(pattern, message) and module.is_initialized():
            number = re.search(r"\bGPU (\d+)", message)
            return torch.device(kind, int(number[1]) if number else module.current_device())
    return torch.device("cpu")


def _frames_of(error: BaseException) -> tuple[list[FrameType], Frames]:
    """Innermost first, with those outside the handler that has caught it."""
    entries, traceback = [], error.__traceback__
    while traceback:
        entries.append((traceback.tb_frame, traceback.tb_lineno))
        traceback = traceback.tb_next
    entries.reverse()
    while entries and (outer := entries[-1][0].f_back):
        entries.append((outer, outer.f_lineno))
    stack = tuple((x.f_code.co_filename, line, x.f_code.co_name) for x, line in entries)
    return [frame for frame, _ in entries], stack


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _segment(device: int, address: int, block: Block) -> dict[str, Any]:
    sizes = dict.fromkeys(("total_size", "allocated_size", "active_size"), block.size)
    only_block = {
        "address": address,
        "size": block.size,
        "requested_size": block.size,
        "state": "active_allocated",
        "frames": _frames_of_block(block),
        "category": block.category,
    }
    kind = {"stream": 0, "segment_type": "large", "segment_pool_id": (0, 0)}
    return {"device": device, "address": address, **sizes, **kind, "blocks": [only_block]}


def _frames_of_block(block: Block) -> list[dict[str, Any]]:
    """Its operator stands where a recorded stack has C++ frames."""
    operator = (("??", 0, block.operator),) if block.operator else ()
    return _as_dicts(operator + block.frames)


def _as_dicts(frames: Frames) -> list[dict[str, Any]]:
    return [{"filename": file, "line": line, "name": name} for file, line, name in frames]
