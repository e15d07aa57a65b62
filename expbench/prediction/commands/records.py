"""What the driver and the script's process tell each other, through files in a scratch folder."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from expbench.config.schema import Job
from expbench.prediction.events import Recording

REQUEST, ISOLATION, ANSWER = "request.pickle", "isolation.pickle", "answer.pickle"
HAS_STEPPED = "has_stepped"  # an empty file
# These changes are made in the script. The others act on its recording, or on nothing predicted.
RECORDED_CHANGES = (
    *("train.precision", "train.attention", "train.fused_optimizer"),
    "parallelism.checkpointing",
)


@dataclass(frozen=True)
class Gpu:
    """What the script is told, if it asks."""

    name: str
    memory_bytes: int
    capability: tuple[int, int]
    has_tf32: bool


@dataclass(frozen=True)
class Request:
    job: Job
    gpu: Gpu | None  # None for CPU ranks
    ranks_per_node: int
    # The second step is preferred: it holds what a first one leaves behind, as all later ones do.
    recorded_step: int = 2
    has_real_writes: bool = False  # to script.writable, where the machine allows no scratch layer


@dataclass
class ScriptSetup:
    """What the script was found to do."""

    world_size: int = 1
    ranks_per_node: int = 1
    # Values of the keys that would make a built-in model train like the script.
    settings: dict[str, Any] = field(default_factory=dict)
    microbatches: int = 1
    rows: int | None = None  # of the recorded microbatch, as the model got it
    samples: float | None = None  # in that microbatch
    tokens: float | None = None
    vocabulary: int | None = None  # the rows of its largest embedding
    loaded_bytes: int = 0  # of the weights that it moves to the GPU before it could shard them
    recomputes: bool = False
    has_batch_norm: bool = False
    can_fuse_optimizer: bool = False
    framework: str | None = None  # transformers or lightning, if its Trainer runs the loop


@dataclass(frozen=True)
class Recorded:
    setup: ScriptSetup
    recording: Recording  # of eager operators, even if the script compiles


@dataclass(frozen=True)
class Stopped:
    reason: str
    place: str | None = None  # the file, line and code at which the script was
    is_error: bool = False  # the script raised it
    is_final: bool = False  # recording the first step instead would not do


def first_rank_variables(world_size: int, ranks_per_node: int) -> dict[str, str]:
    """What torchrun sets for rank 0. Nothing listens at its address."""
    on_node = min(world_size, ranks_per_node)
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"), "0"),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(world_size)),
        "LOCAL_WORLD_SIZE": str(on_node),
        "GROUP_WORLD_SIZE": str(-(-world_size // on_node)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "TORCHELASTIC_RUN_ID": "expbench",
    }


def write(file: Path, content: object) -> None:
    partial = file.with_suffix(".partial")
    partial.write_bytes(pickle.dumps(content))
    partial.rename(file)


def read(file: Path) -> Any:
    return pickle.loads(file.read_bytes())
