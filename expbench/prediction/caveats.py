"""What a prediction says when it cannot model something, or has to assume it."""

import traceback
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from expbench.prediction.events import Event, MatmulCall, Operator

if TYPE_CHECKING:
    from expbench.config.hardware import Profile
    from expbench.config.schema import Job

OWN_STEP = (
    "Workload.step does not call backward exactly once, and only such a step can be predicted: "
    "run the job."
)
EMULATED_FLOAT8 = "Float8 is only emulated on CPU, so it has no time: use a GPU's profile."
DATASET = "Every batch is taken to have the shapes of the first, and to be loaded in no time."
NO_TOKENS = "predict.tokens has no effect on a model without Workload.tokens_per_sample."
EVEN_ROUTING = (
    "The router's choices depend on its weights, so every expert is taken to get as many tokens."
)
READS_VALUES = (
    "The model reads the value of a tensor that depends on its weights. A number was taken to be "
    "1 and a truth value false; if the model branches on it, the real step may do other work."
)
MEMORY_BUDGET = (
    "compiler.activation_memory_budget is taken to keep that share of the blocks and to recompute "
    "the rest. The compiler recomputes cheaper operators first, so the time is an upper bound."
)
NO_RING = (
    "parallelism.cp needs a model that calls scaled_dot_product_attention, with a call that a "
    "fused kernel can take."
)
OUTSIDE_WEIGHTS = (
    "The step uses weights that belong to neither the module nor the loss: make their module a "
    "child of one of those."
)
OWN_COMPILATION = (
    "The model's own torch.compile is taken to run eager operators: use compiler=inductor instead."
)
EARLY_AUTOCAST = (
    "A torch.autocast for CUDA was made before the prediction, and without a GPU torch forgets "
    "whether it was enabled. It is taken to be enabled only if it names another dtype than fp16: "
    "to be sure, name the model with model.factory in a new process."
)
RANDOM_NUMBERS = (
    "The step draws random numbers, and one seeded step was recorded. If they decide which layers "
    "run, other steps take another time and other memory."
)
SPARSE = "The size of a sparse tensor depends on the data, so the step is only known by running it."
RECURRENT = (
    "A recurrent layer is taken to launch kernels for each position, where cuDNN fuses them, so "
    "the time is an upper bound."
)
_ALIGNMENT = 8  # elements of 16 bits, for the fastest kernels
_LARGE = 1e9  # FLOPs. A smaller matmul is bound by its launch.
_NEGLIGIBLE = 0.05  # of the arithmetic


def of_operators(events: Sequence[Event], is_gpu: bool, precision: str) -> Iterator[str]:
    operators = (event for event in events if isinstance(event, Operator))
    matmuls = [(x.name, x.work) for x in operators if isinstance(x.work, MatmulCall)]

    def matters(chosen: Iterable[MatmulCall]) -> bool:
        return sum(x.flops for x in chosen) > _NEGLIGIBLE * sum(x.flops for _, x in matmuls)

    if matters(work for name, work in matmuls if name == "convolution"):
        yield (
            "A convolution is costed as the matmul of its size. None was measured for the "
            "profile, so the error may be outside the range."
        )
    if is_gpu and matters(work for _, work in matmuls if work.dtype == "fp32"):
        if precision == "fp32":
            advice = "Large models usually train with train.precision=bf16."
        else:
            advice = f"The model runs them so despite train.precision={precision}."
        yield f"The matmuls are in fp32, which no validation run used. {advice}"
    large = (work for name, work in matmuls if name != "convolution" and work.flops > _LARGE)
    halves = (work for work in large if "16" in work.dtype)
    if is_gpu and matters(x for x in halves if x.columns % _ALIGNMENT or x.depth % _ALIGNMENT):
        yield (
            f"A large matmul has a width that is no multiple of {_ALIGNMENT}, as an unpadded "
            "vocabulary has. GPUs run those with slower kernels, so the time is a lower bound."
        )


def random_work(least: float, mean: float, most: float, typical: float) -> str:
    return (
        f"Random numbers decide the step's work: a rank's microbatch had {least:.2g} to {most:.2g} "
        f"FLOPs, and {mean:.2g} on average. The time is that of one with {typical:.2g}, and the "
        "memory that of the heaviest. Ranks that draw differently also wait for the slowest."
    )


def triton(kernel: str) -> str:
    return f"The work of the Triton kernel {kernel} cannot be read from its call: run the job."


def higher_order(operator: str) -> str:
    return f"The work of {operator} depends on the functions that it is given: run the job."


def needs_values(operator: str) -> str:
    return (
        f"The result of {operator} depends on the values of weights or activations, so the step's "
        "shapes are only known by running it."
    )


def failed_without_weights(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if "site-packages" not in each.filename] or frames
    reason = next(iter(str(error).strip().splitlines()), "")
    return (
        f"The step cannot run on tensors that hold no data ({own[-1].filename}:{own[-1].lineno}, "
        f"{type(error).__name__}: {reason}). If the job itself runs, it has to be measured."
    )


def opaque(operators: Sequence[str]) -> str:
    return (
        f"The arithmetic of {', '.join(operators)} is unknown. Only its memory traffic is counted, "
        "so the time is a lower bound."
    )


def of_settings(job: "Job", profile: "Profile") -> Iterator[str]:
    from expbench.prediction import all_reduce  # late, because a script's Python may lack numpy

    options, backend = job.parallelism, job.compiler.backend
    if not (profile.is_validated or profile.is_calibrated):
        yield (
            f"No run on hardware={profile.name} has checked its profile, so its error may be well "
            "outside the range: calibrate it, or give predict.anchor."
        )
    if job.dims.world_size > profile.gpus_per_node:
        yield from all_reduce.assumptions(profile)
    if backend not in (None, "inductor", "cudagraphs"):
        yield f"compiler.backend={backend} is taken to run the operators of eager mode."
    if options.data == "simple_fsdp":
        yield f"parallelism.data={options.data} is modelled with the units and prefetch of fsdp."
    if options.data == "fsdp1" and job.model.lora.rank:
        yield "Each adapter is a unit of fsdp1. Their many small collectives are left out."
    if options.uses_ddp and options.comm_hook == "powersgd":
        yield "PowerSGD is taken to send the factors of square matrices, with no error feedback."
    if options.offloads and not profile.is_cpu:
        yield (
            f"The offloaded optimizer is taken to run at hardware.host_memory_gb_s="
            f"{profile.host_memory_gb_s:g}, and the host's memory to be large enough."
        )
    if profile.threads and job.threads_per_rank != profile.threads:
        yield (
            f"The profile was measured with cluster.threads_per_rank={profile.threads}, and this "
            f"job has {job.threads_per_rank}. Its kernels are taken to scale perfectly."
        )
