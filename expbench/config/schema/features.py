"""The sections that only one feature reads."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from expbench.config.limits import (
    Lines,
    ListOf,
    OneOf,
    OptionalCount,
    OptionalLine,
    OptionalPositive,
    Real,
    Whole,
)
from expbench.hardware.bus import COLLECTIVES


@dataclass(frozen=True)
class Script:
    path: OptionalLine = None
    """Your training script, a `.py` file."""
    command: Any = field(default_factory=list)  # config.script makes it a list of words
    """Any training command, in place of `script.path`. Usually it is what follows `--`."""
    args: Any = field(default_factory=list)  # config.script makes it a list of words
    """The script's arguments, as a string or a list. They come before `script.flags`."""
    flags: dict[str, Any] = field(default_factory=dict)
    """The script's flags: `+script.flags.NAME=VALUE` passes `--NAME VALUE`."""
    flag_style: Annotated[str, OneOf("space", "equals", "hydra")] = "space"
    """How `script.flags` are passed: as `--NAME VALUE`, `--NAME=VALUE` or `NAME=VALUE`."""
    torchrun: bool = True
    """If false, the script is started once, without torchrun's variables. That is the default for
    a command without `world_size`."""
    patience_s: Annotated[float, Real()] = 5.0
    """How long to wait after it has become evident that the script trains and no step can be seen,
    before the job fails."""
    writable: Lines = field(default_factory=list)
    """Paths whose changes are kept. [All other writes](your-own-model.md#your-files) are discarded
    or refused."""
    changes: Lines = field(default_factory=list)
    """The keys that [change the script](speeding-up.md#the-changes). It is filled in with those
    that you set: all others leave the script's own choice as it is."""
    samples_per_step: OptionalCount = None
    """The samples in one optimizer step, over all ranks. If unset, expbench counts them."""
    samples_per_rank: OptionalCount = None
    """The samples in one optimizer step on each rank, in place of `script.samples_per_step`."""
    tokens_per_sample: OptionalCount = None
    """The tokens in one sample. If unset, expbench counts them."""

    @property
    def is_given(self) -> bool:
        return bool(self.path or self.command)

    @property
    def is_started_once(self) -> bool:
        """Whether it is a command that chooses its own ranks."""
        return bool(self.command) and not self.torchrun


@dataclass(frozen=True)
class Collectives:
    ops: Annotated[Any, ListOf(OneOf(*COLLECTIVES), empty=False)] = field(
        default_factory=lambda: list(COLLECTIVES)
    )
    """The collectives to time."""
    sizes_mb: Annotated[Any, ListOf(Real(high=65536), empty=False)] = field(
        default_factory=lambda: [2**-10, 2**-6, 0.25, 1, 4, 16, 64]
    )
    """The sizes at which to time each one, in MiB. The default runs from 1 KiB to 64 MiB, and on
    GPUs continues to 1 GiB."""
    check_nodes: bool = False
    """Also measure each node on its own. `expbench doctor` turns this on."""


@dataclass(frozen=True)
class Wandb:
    project: OptionalLine = None
    """The W&B project. If unset, nothing is sent."""
    entity: OptionalLine = None
    """The W&B user or team."""
    mode: Annotated[str | None, OneOf("online", "offline")] = None
    """The `mode` of `wandb.init`."""


@dataclass(frozen=True)
class Predict:
    tokens: Annotated[float | None, Real(high=1e18)] = None
    """The number of tokens to train on, from which the days of training are predicted."""
    price_per_gpu_hour: OptionalPositive = None
    """A price in any currency, from which the cost is predicted."""
    anchor: OptionalLine = None
    """A run or sweep directory, whose
    [measured time scales the predictions](prediction.md#anchors)."""
    fixes_s: Annotated[float, Real(zero=True, high=3600)] = 60.0
    """The seconds after which the search for [changes that would fit](memory.md#what-would-fit)
    stops, for all jobs of a command together. It also applies to a real run. 0 turns it off."""


@dataclass(frozen=True)
class Tune:
    memory_gib: OptionalPositive = None
    """A limit on `memory.peak_bytes`, for `expbench tune` and `train.batch_size=max`."""


@dataclass(frozen=True)
class Watch:
    trace_steps: Annotated[int, Whole(1, 100)] = 3
    """The steps in one trace."""
    trace_time_pct: Annotated[float, Real(zero=True, high=100)] = 1.0
    """No automatic trace begins once tracing has cost this percentage of the job's time so far, or
    of its first ten minutes. With 0, only `expbench trace` takes any."""
    trace_disk_mb: Annotated[float, Real(zero=True)] = 500.0
    """The most that all traces of the run may take up, in MiB."""
    hang_s: OptionalPositive = None
    """The seconds without progress after which a rank saves its stacks. If unset, 20 seconds or
    ten steps' time, whichever is longer."""
