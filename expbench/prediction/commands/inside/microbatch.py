"""One of a script's microbatches: what it was given, and what it found held from earlier ones."""

import gc

from torch import Tensor

from expbench.prediction.commands.inside.models import Models
from expbench.prediction.commands.inside.script import FakeScript
from expbench.prediction.events import Allocation
from expbench.script.observer.records import Call


class Microbatch:
    def __init__(self, inputs: list[Tensor], first_call: int) -> None:
        """`first_call` is the number of calls that the observer has counted in this step."""
        self.size, self.first_call = sum(each.numel() for each in inputs), first_call
        self.calls: list[Call] = []
        self.synchronizes = False  # whether its backward reduces the gradients
        self.is_compiled_whole = False
        self.has_gradients_in_forward = self.has_gradients_in_backward = False
        self.resident_bytes = 0

    def note_call(self, script: FakeScript) -> None:
        self.is_compiled_whole |= script.compile_calls.is_in_function
        self.synchronizes = script.wrappers.synchronizes()

    def start_recording(self, models: Models, script: FakeScript) -> None:
        log = script.tracer.log
        models.register_parameters()
        gc.collect()  # what is only left in a cycle would not last through a run
        script.tracer.restart()
        log.begin("forward")
        # Such as the last step's logits, which a variable holds until the new ones replace them.
        for storage, size in models.other_storages().items():
            if storage in log.live:
                log.add(Allocation(storage, size, "activations"))
            else:
                self.resident_bytes += size

    def note_gradients(self, models: Models, is_backward: bool) -> None:
        has_gradients = any(x.grad is not None for x in models.optimized_weights())
        if is_backward:
            self.has_gradients_in_backward = has_gradients
        else:
            self.has_gradients_in_forward = has_gradients
