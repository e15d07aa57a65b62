"""The parts that together make a script run without weights, devices or peers."""

from dataclasses import dataclass

from expbench.prediction.commands.inside.answers import Answers
from expbench.prediction.commands.inside.compiling import CompileCalls
from expbench.prediction.commands.inside.tensors import FakeTensors
from expbench.prediction.commands.inside.tracing import ScriptTracer
from expbench.prediction.commands.inside.wrappers import Wrappers
from expbench.prediction.commands.records import Request


@dataclass(frozen=True)
class FakeScript:
    request: Request
    answers: Answers
    tracer: ScriptTracer
    tensors: FakeTensors
    wrappers: Wrappers
    compile_calls: CompileCalls
    caveats: list[str]

    @property
    def is_gpu(self) -> bool:
        return self.request.gpu is not None
