"""Where this rank stands among the others."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from expbench.config.schema import Job


@dataclass(frozen=True)
class Mesh:
    device: torch.device
    data: DeviceMesh

    @property
    def replica(self) -> int:
        """Which slice of the global batch is this rank's."""
        return self.data.get_local_rank()

    def groups(self) -> list[dist.ProcessGroup]:
        assert dist.group.WORLD is not None
        return [dist.group.WORLD, *self.data.get_all_groups()]


def build_mesh(job: Job, device: torch.device) -> Mesh:
    return Mesh(device, init_device_mesh(device.type, (job.ranks,), mesh_dim_names=("data",)))
