"""Every rank on this machine."""

import os
import platform
from dataclasses import replace
from pathlib import Path

from expbench.clusters.base import Cluster, Fleet
from expbench.clusters.node import Node, ProcessNode
from expbench.clusters.probe import RUNNER, ask_torch
from expbench.clusters.team import Post
from expbench.config.keys import updated
from expbench.config.machine import Hardware, cpu_hardware
from expbench.config.resolve import resolve
from expbench.config.schema import Job

# One of these exists wherever Linux has a GPU driver: NVIDIA, AMD, Intel, WSL.
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/nvhost-gpu", "/dev/kfd", "/dev/dri", "/dev/dxg")


class LocalCluster(Cluster):
    is_mirrored = False

    def resolve(self, job: Job) -> tuple[Job, list[str]]:
        return resolve(updated(job, {"cluster.interface": None}), local_hardware(job))

    def _posts(self, job: Job, fleet: Fleet) -> list[Post]:
        name = platform.node()

        def start() -> Node:
            node = ProcessNode(name, fleet.inbox, RUNNER, os.environ | job.env)
            return self._greeted(node, job, toward=None)

        return [Post(fleet.node(name, start), list(range(job.ranks)))]


def local_hardware(job: Job) -> Hardware:
    hardware = cpu_hardware(os.environ | job.env)
    if job.device == "cpu" or not any(Path(file).exists() for file in _DRIVER_FILES):
        return hardware
    accelerator, count = ask_torch(job.env, "accelerators")
    return replace(hardware, accelerator=accelerator, accelerators=count)
