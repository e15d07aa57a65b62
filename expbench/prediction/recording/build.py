"""Building a job's model with its parameters on the meta device."""

import os
from unittest import mock

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from expbench.config.errors import ConfigError
from expbench.config.schema import Job
from expbench.models.deferred import DeferredTensors
from expbench.models.huggingface import parameters_on_meta
from expbench.models.workload import Workload, WorkloadError
from expbench.train.engine.build import build_workload

_MAX_REAL_BYTES = 2**30  # of a model that cannot be built without its weights


# Otherwise transformers' from_pretrained looks for hub kernels, and refuses the meta device.
@mock.patch.dict(os.environ, USE_HUB_KERNELS="NO")
def build_without_weights(job: Job) -> Workload:
    sizes: list[int] = []

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        sizes.append(0 if is_lazy(parameter) else parameter.nbytes)

    try:
        with (
            parameters_on_meta(),
            register_module_parameter_registration_hook(count),
            DeferredTensors(),
        ):
            return build_workload(job)
    except (ConfigError, WorkloadError):
        raise
    except Exception:  # it may need real weights, as a lazy module does
        if not job.model.is_custom or sum(sizes) > _MAX_REAL_BYTES:
            raise
        return build_workload(job)
