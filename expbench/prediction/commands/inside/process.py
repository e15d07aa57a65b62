"""Preparing a process of a predicted command, once it has imported torch."""

from contextlib import ExitStack

from torch.amp import GradScaler

from expbench.compat.fake_cuda import fake_cuda_queries
from expbench.compat.operators import during_backward
from expbench.prediction.commands.inside import loading, ranks
from expbench.prediction.commands.inside.answers import Answers
from expbench.prediction.commands.inside.compiling import CompileCalls
from expbench.prediction.commands.inside.script import FakeScript
from expbench.prediction.commands.inside.steps import StepRecorder
from expbench.prediction.commands.inside.tensors import FakeTensors
from expbench.prediction.commands.inside.tracing import ScriptLog, ScriptTracer
from expbench.prediction.commands.inside.wrappers import Wrappers
from expbench.prediction.commands.records import Request
from expbench.prediction.recording.accelerator import gpu_kernels
from expbench.script.changes.hooks import change_arguments
from expbench.script.changes.table import changes_of
from expbench.script.checking.randomness import seed_process

_for_good = ExitStack()  # never closed: the process is killed


def prepare(request: Request, answers: Answers) -> None:
    job, gpu = request.job, request.gpu
    tracer = ScriptTracer(ScriptLog(), answers)
    tensors = FakeTensors(tracer.fake_mode, request, answers)
    _for_good.enter_context(tensors)
    _for_good.enter_context(during_backward(tensors))  # for a checkpoint's recomputation
    if gpu:
        fake_cuda_queries(gpu, lambda: ranks.visible_gpus(request), answers.stop)
        # It would look for the GPU. Its passes over the gradients are simulated.
        change_arguments(GradScaler, lambda given: given.update(enabled=False))
        _for_good.enter_context(gpu_kernels(job.train.attention))
    seed_process()  # so that shuffled batches give the same answer every time
    ranks.run_only_the_first(request)
    caveats = loading.load_no_weights(answers.stop)
    parts = tracer, tensors, Wrappers(answers.stop, tensors.weights_on_gpu), CompileCalls()
    StepRecorder(FakeScript(request, answers, *parts, caveats))
    for change in changes_of(job, job.script.changes):
        change.apply()
