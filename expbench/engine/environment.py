"""The software and hardware that a job ran on."""

import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist

from expbench.config.keys import hide_secret
from expbench.config.machine import physical_cores
from expbench.config.schema import Job
from expbench.results.schema import Environment

_PACKAGES = ("expbench", "transformers", "triton", "numpy", "hydra-core")
# Variables that change speed. Nothing else is read, and a name that hints at a secret is hidden.
_VARIABLES = re.compile(
    r"(NCCL|RCCL|CCL|GLOO|FI|UCX|OMP|GOMP|KMP|MKL|DNNL|ONEDNN|MALLOC|CUBLAS|CUDNN|MIOPEN|HSA"
    r"|TORCH|PYTORCH|TORCHINDUCTOR|TORCHDYNAMO)_\w+"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_\w+|CUDA_LAUNCH_BLOCKING|ZE_AFFINITY_MASK"
    r"|LD_PRELOAD"
)


def describe_environment(job: Job, device: torch.device, start_method: str) -> Environment:
    cpu = _cpu_name()
    name, memory = cpu, None
    if device.type != "cpu":
        properties = torch.get_device_module(device).get_device_properties(device)
        name, memory = properties.name, properties.total_memory
    commit = _git("describe", "--always", "--dirty", "--abbrev=40", "--exclude=*")
    return Environment(
        versions=_versions(device),
        hostname=platform.node(),
        platform=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpu=cpu,
        cores=physical_cores(),
        memory_bytes=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        device=name,
        device_memory_bytes=memory,
        backend=str(dist.get_backend()),
        threads=torch.get_num_threads(),
        start_method=start_method,
        git_commit=commit.removesuffix("-dirty") if commit else None,
        git_dirty=commit.endswith("-dirty") if commit else None,
        variables={
            variable: hide_secret(variable, value)
            for variable, value in sorted(os.environ.items())
            if variable in job.env or _VARIABLES.fullmatch(variable)
        },
    )


def _versions(device: torch.device) -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    if device.type == "cuda":
        runtime = "rocm" if torch.version.hip else "cuda"
        versions[runtime] = str(torch.version.hip or torch.version.cuda)
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return versions


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return match[1] if match else platform.machine()


def _git(*arguments: str) -> str | None:
    """Asked of the folder that the command was run in: the user's project."""
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() if done.returncode == 0 else None
