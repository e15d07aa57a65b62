"""Where this rank stands among the others."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from expbench.config.schema import Job


@dataclass(frozen=True)
class Mesh:
    device: torch.device
    whole: DeviceMesh
    data: DeviceMesh  # under HSDP, two axes: replicate and shard
    tensor: DeviceMesh | None
    pipeline: DeviceMesh | None

    @property
    def replica(self) -> int:
        """Which slice of the global batch is this rank's."""
        return self.data.mesh.flatten().tolist().index(dist.get_rank())


def build_mesh(job: Job, device: torch.device) -> Mesh:
    replicate = job.parallelism.replicate if job.parallelism.data == "fsdp" else 1
    # The more an axis communicates, the closer together its ranks are.
    degrees = {
        "pipeline": job.pipeline_ranks,
        "replicate": replicate,
        "data": job.data_parallel_ranks // replicate,
        "tensor": job.tensor_ranks,
    }
    axes = {name: degree for name, degree in degrees.items() if degree > 1 or name == "data"}
    whole = init_device_mesh(device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
    return Mesh(
        device,
        whole,
        data=whole["replicate", "data"] if "replicate" in axes else whole["data"],
        tensor=whole["tensor"] if "tensor" in axes else None,
        pipeline=whole["pipeline"] if "pipeline" in axes else None,
    )


def pass_on(sent: Tensor, received: Tensor, group: dist.ProcessGroup | None = None) -> None:
    """Every rank of the group sends to the next and receives from the one before, all at once."""
    me, size = dist.get_rank(group), dist.get_world_size(group)
    send = dist.P2POp(dist.isend, sent, group=group, group_peer=(me + 1) % size)
    receive = dist.P2POp(dist.irecv, received, group=group, group_peer=(me - 1) % size)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
