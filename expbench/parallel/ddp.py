"""DistributedDataParallel."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from expbench.config.schema import Parallelism
from expbench.parallel.mesh import Mesh


def apply_ddp(model: nn.Module, options: Parallelism, mesh: Mesh) -> DistributedDataParallel:
    return DistributedDataParallel(
        model,
        process_group=mesh.data.get_group(),
        bucket_cap_mb=options.bucket_cap_mb,
        gradient_as_bucket_view=options.bucket_views,
        find_unused_parameters=options.find_unused_parameters,
    )


def bucket_bytes(model: nn.Module) -> list[int] | None:
    """The buckets in use now: DDP starts with a guess, and rebuilds them after the first step."""
    if not isinstance(model, DistributedDataParallel):
        return None
    facts = model._get_ddp_logging_data()
    sizes = facts.get("rebuilt_bucket_sizes") or facts["bucket_sizes"]
    return [int(size) for size in sizes.split(",")]
