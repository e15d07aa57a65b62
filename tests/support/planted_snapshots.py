"""Writing a snapshot as torch's CUDA allocator would, for a program that a test spells out."""

import pickle
from contextlib import contextmanager

MIB = 1 << 20
TORCH = "/venv/lib/python3.12/site-packages/torch"
NATIVE = {"filename": "CUDACachingAllocator.cpp", "line": 0, "name": "malloc"}
MODULE_CALL = (f"{TORCH}/nn/modules/module.py", 1790, "_call_impl")
OPTIMIZER_STEP = (f"{TORCH}/optim/optimizer.py", 500, "wrapper")


class Allocator:
    """Each block gets a segment of its own, which is released with it."""

    def __init__(self, device=0, has_frames=True):
        self.device, self.has_frames = device, has_frames
        self.events, self.annotations, self.live = [], [], {}
        self.now, self.next_address = 1_700_000_000_000_000, 1 << 40

    def event(self, action, **fields):
        self.now += 10
        self.events.append({"action": action, "stream": 0, "time_us": self.now, **fields})

    def frames(self, stack):
        python = [dict(zip(NATIVE, frame, strict=True)) for frame in stack]
        return [NATIVE, *python] if self.has_frames and stack else []

    def alloc(self, size, *stack):
        """The innermost frame comes first."""
        address = self.next_address
        self.next_address += size + 2 * MIB
        self.live[address] = size, self.frames(stack)
        self.event("segment_alloc", addr=address, size=size)
        self.event("alloc", addr=address, size=size, frames=self.live[address][1])
        return address

    def free(self, *addresses):
        for address in addresses:
            size, _ = self.live.pop(address)
            for action in ("free_requested", "free_completed", "segment_free"):
                self.event(action, addr=address, size=size, frames=[])

    def fail(self, size, device_free, *stack):
        self.event("oom", size=size, device_free=device_free, frames=self.frames(stack))

    @contextmanager
    def annotated(self, name):
        for stage in ("START", "END"):
            self.now += 10
            entry = {"stage": stage, "name": name, "device": self.device, "time_us": self.now}
            self.annotations.append(entry)
            if stage == "START":
                yield

    def snapshot(self, max_entries=None):
        segments = [
            segment(address, [(size, frames)], device=self.device)
            for address, (size, frames) in self.live.items()
        ]
        kept = self.events[-max_entries:] if max_entries else self.events
        traces = [[] for _ in range(self.device)] + [kept]
        return {
            "segments": segments,
            "device_traces": traces,
            "external_annotations": self.annotations,
        }


def segment(address, blocks, device=0, is_expandable=False):
    """Each block is its size and its frames, which are None if it is free."""
    listed, start = [], address
    for size, frames in blocks:
        state = "inactive" if frames is None else "active_allocated"
        sizes = {"size": size, "requested_size": size}
        listed.append({"address": start, **sizes, "state": state, "frames": frames or []})
        start += size
    place = {"device": device, "address": address, "total_size": start - address}
    return place | {"is_expandable": is_expandable, "blocks": listed}


def train(steps=4, leak=0, layers=4, fails_in_step=None, is_annotated=True, **options):
    """Each layer has 10 MiB of weights, and keeps 30 MiB for backward. Backward has no frames."""
    gpu = Allocator(**options)
    build = (f"{TORCH}/nn/modules/linear.py", 99, "__init__"), ("/job/model.py", 5, "__init__")
    weights = [gpu.alloc(10 * MIB, *build) for _ in range(layers)]
    forward = MODULE_CALL, ("/job/train.py", 20, "main")
    update = OPTIMIZER_STEP, ("/job/train.py", 23, "main")
    for step in range(steps):
        kept = []
        for layer in range(layers):
            scratch = gpu.alloc(MIB, ("/job/model.py", 11, "forward"), *forward)
            if step == fails_in_step and layer == layers - 1:
                gpu.fail(30 * MIB, 8 * MIB, ("/job/model.py", 12, "forward"), *forward)
                gpu.free(scratch, *kept)  # as the exception unwinds
                return gpu
            kept.append(gpu.alloc(30 * MIB, ("/job/model.py", 12, "forward"), *forward))
            gpu.free(scratch)
        gradients = []
        for activation in reversed(kept):
            scratch = gpu.alloc(2 * MIB)
            gradients.append(gpu.alloc(10 * MIB))
            gpu.free(activation, scratch)
        with gpu.annotated("Optimizer.step#Mine.step" if is_annotated else "anything"):
            if step == 0:
                for _ in weights:
                    gpu.alloc(20 * MIB, ("/job/mine.py", 7, "step"), *update)
            gpu.free(gpu.alloc(5 * MIB, ("/job/mine.py", 9, "step"), *update))
        gpu.free(*gradients)
        if leak:
            gpu.alloc(leak, ("/job/train.py", 25, "main"))
    return gpu


def write(file, snapshot):
    file.write_bytes(pickle.dumps(snapshot))
    return file
