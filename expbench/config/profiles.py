"""The hardware profile to assume for a job that names none."""

from dataclasses import replace
from functools import cache

import yaml

from expbench.config.hardware import DTYPES, Profile, cpu_profile
from expbench.config.keys import updated
from expbench.config.sources import BUILT_IN
from expbench.config.validate import hardware_profile

# Round figures for one core of a server. They give the right memory, but no time to report.
_ANY_CORE = Profile(
    name="this machine",
    memory_gib=1,
    memory_gb_s=10,
    tflops=dict.fromkeys(DTYPES, 0.08),
    threads=1,
    gpus_per_node=4096,
    intra_node_us=40,
    inter_node_us=100,
    inter_node_interference=0.5,
)
_LINKS = {"intra_node_gb_s": 1.5, "inter_node_gbit_s": 10.0}


def any_cpu(memory_bytes: float) -> Profile:
    return with_links(cpu_profile(replace(_ANY_CORE, memory_gib=memory_bytes / 2**30)))


def with_links(profile: Profile) -> Profile:
    """With some speed for each link that the profile lacks."""
    return updated(profile, {key: getattr(profile, key) or x for key, x in _LINKS.items()})


def gpu_named(name: str | None) -> Profile:
    """The built-in profile for a Slurm gpu_type, or else the one with the most memory."""
    named = [each for each in _built_in() if each.name.startswith((name or "?").lower())]
    largest = max(named or _built_in(), key=lambda each: each.memory_gib)
    return largest if named else replace(largest, name=f"even the largest GPU, {largest.name}")


def gpu_like(device_name: str, memory_bytes: int) -> Profile:
    """For the GPU that torch reports. One that has no profile gets an H100's speeds."""
    known = (each for each in _built_in() if (each.device_name or "?") in device_name)
    profile = next(known, gpu_named("h100"))
    return replace(profile, name="this GPU", memory_gib=memory_bytes / 2**30)


@cache
def _built_in() -> list[Profile]:
    files = sorted((BUILT_IN / "hardware").iterdir())
    return [hardware_profile(yaml.safe_load(file.read_bytes())) for file in files]
