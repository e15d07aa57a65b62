"""A hardware profile: what a prediction knows of a device, its host and its links.

Its fields are the `hardware.*` keys, and are documented like those in config/schema. A built-in
profile takes its specifications from hardware/devices.py, and its node and fitted values from its
file in conf/hardware. The defaults here are for any GPU. benchmarks/prediction_fit.py fitted them,
except those that are marked as assumed, to the measurements that docs/prediction.md credits.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated

from expbench.config.limits import OneOf, OptionalCount, OptionalPositive, Positive, Real, Whole
from expbench.hardware.curves import Curve

DTYPES = ("fp32", "tf32", "bf16", "fp16", "float8")

Cost = Annotated[float, Real(zero=True)]
Share = Annotated[float, Real(zero=True, high=1)]


@dataclass(frozen=True, kw_only=True)
class Profile:
    name: str = "custom"
    """The name shown in predictions."""
    file: str | None = None
    """A profile from `expbench calibrate`, in place of a built-in one."""
    device: Annotated[str, OneOf("cpu", "cuda", "xpu")] = "cuda"
    """The kind of device."""
    device_name: str | None = None
    """The device's name, as torch reports it."""
    threads: OptionalCount = None
    """For a CPU, the threads of each rank when the profile was measured."""
    is_calibrated: bool = False
    """Whether `expbench calibrate` measured the profile."""
    is_validated: bool = True
    """Whether enough runs on this device were measured to know the profile's error."""

    memory_gib: Positive
    """The device's memory."""
    memory_gb_s: Positive
    """The device's memory bandwidth."""
    tflops: dict[str, float]
    """Peak dense TFLOP/s for each dtype, as in `hardware.tflops.bf16`."""
    power_w: OptionalPositive = None
    """The device's rated power."""
    power_limit_w: OptionalPositive = None
    """A power cap below the rated power, which slows matmuls and attention."""
    gpus_per_node: Annotated[int, Whole(1, 4096)] = 8
    """The GPUs in a node. `cluster.gpus_per_node` and `cluster.ranks_per_node` also set it."""
    intra_node_gb_s: OptionalPositive = None
    """The bandwidth of one GPU's link within a node, in one direction. Setting it drops the
    profile's measured times for that link."""
    inter_node_gbit_s: OptionalPositive = None
    """The network bandwidth of a whole node, in one direction. Setting it drops the profile's
    measured times for that link."""
    host_link_gb_s: OptionalPositive = None
    """The bandwidth between a GPU and its host, in one direction."""
    host_memory_gb_s: Positive = 25.0
    """Each rank's bandwidth to CPU memory, used only for offloading (assumed)."""

    kernel_us: Cost = 3.1
    """The duration of the shortest kernel."""
    memory_efficiency: Positive = 0.87
    """The fraction of `memory_gb_s` that kernels reach."""
    operator_gb_s: dict[str, float] = field(default_factory=dict)
    """The bandwidth of each operator that has a rate of its own."""
    cache_mib: Cost = 0.0
    """An operator that touches less memory than this is not bound by `memory_gb_s`."""
    matmul_efficiency: Positive = 0.8
    """The fraction of the peak that a large matmul reaches when timed alone."""
    matmul_edge: Cost = 0.0
    """A matmul costs as much as if its output had this many more rows and columns."""
    matmul_depth: Cost = 31.0
    """A matmul costs as much as if its inner dimension were this much longer."""
    sustained_efficiency: Positive = 0.79
    """A kernel's speed during training, relative to its speed when timed alone."""
    tensorwise_efficiency: Positive = 1.0
    """The efficiency of tensorwise float8 matmuls, relative to that of bf16 ones."""
    rowwise_efficiency: Positive = 0.63
    """The efficiency of rowwise float8 matmuls, relative to that of bf16 ones."""
    attention_efficiency: Positive = 0.44
    """The fraction of the peak that attention reaches."""
    attention_tile: Cost = 128.0
    """Attention's tile size, in tokens. A causal mask skips only whole tiles (assumed)."""
    attention_softmax: Cost = 24.0
    """The softmax costs as much as if the head dimension were this much larger (assumed)."""

    operator_us: Cost = 10.8
    """The host's time for each operator."""
    dispatch_us: Cost = 26.1
    """The host's time for each operator that is dispatched through Python, as a DTensor's are."""
    collective_us: Cost = 35.4
    """The host's time for each collective."""
    fsdp_us: Cost = 40.0
    """The host's time for each parameter that FSDP gathers or reduces (assumed)."""
    pipeline_us: Cost = 200.0
    """The host's time for each forward or backward of a pipeline stage (assumed)."""

    intra_node_efficiency: Positive = 0.75
    """The fraction of `intra_node_gb_s` that collectives reach."""
    intra_node_us: Cost = 1.0
    """The latency of each step of a ring within a node."""
    inter_node_efficiency: Positive = 0.85
    """The fraction of `inter_node_gbit_s` that collectives reach."""
    inter_node_us: Cost = 3.5
    """The latency of each step of a ring between nodes."""
    curves: list[Curve] = field(default_factory=list)
    """Measured times of collectives. Each curve takes the place of its collective's formula."""
    intra_node_interference: Share = 0.23
    """The time that computation loses to an overlapped collective within a node, as a fraction of
    the collective's time."""
    inter_node_interference: Share = 0.23
    """The same for a collective between nodes."""
    async_tp_overlap: Share = 0.53
    """The fraction of a tensor-parallel collective's time that `parallelism.async_tp` hides."""

    allocator_overhead: Annotated[float | None, Real(zero=True)] = None
    """Memory that is reserved but not allocated, as a fraction of allocated memory. If unset,
    CUDA's caching allocator is simulated. Set it to 0 for a job with `expandable_segments`."""
    context_gib: Cost = 0.75
    """Memory for the driver's context and the libraries' kernels (assumed)."""
    communicator_gib: Cost = 0.4
    """Memory for NCCL's buffers, for each mesh axis (assumed)."""

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"


def cpu_profile(profile: Profile) -> Profile:
    """On CPU, measured times include launch costs, and collectives use the ranks' own cores."""
    return replace(
        profile,
        device="cpu",
        kernel_us=0.0,
        collective_us=0.0,
        intra_node_interference=1.0,
        allocator_overhead=0.0,
        context_gib=0.5,  # Python and torch
        communicator_gib=0.0,
    )
