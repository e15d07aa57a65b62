"""Giving a model fake weights, and recording its optimizers' step."""

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from expbench.config.schema import Job
from expbench.measure.optimizers import optimizer_state
from expbench.models.finding_experts import expert_modules
from expbench.models.nested import tensors_in
from expbench.models.workload import Workload
from expbench.prediction.events import Parameter, Update
from expbench.prediction.recording.tracer import Tracer
from expbench.train.engine.optimizer import build_optimizers, rebind
from expbench.train.parallel.dtypes import at_least_fp32, mixed_dtypes
from expbench.train.parallel.parameters import aliases, local_part, set_parameter
from expbench.train.parallel.pipeline.trace import compute_type


class FakeWeights:
    def __init__(self, workload: Workload, job: Job, tracer: Tracer, in_float8: Collection[str]):
        """Replaces the model's weights by fake ones, in the dtype that FSDP would gather."""
        self._workload, self._job, self._tracer = workload, job, tracer
        self._original = dict(workload.module.named_parameters())
        self._replaced: list[tuple[str, Tensor]] = list(self._original.items())
        self.parameters: list[Parameter] = []
        self._hooks: list[RemovableHandle] = []
        model = workload.module
        experts = {x for module in expert_modules(model).values() for x in module.parameters()}
        for names in aliases(model):
            old = self._original[names[0]]
            new = self._replace(names, compute_type(old, mixed_dtypes(job.parallelism)[0]))
            parameter = Parameter(
                names[0],
                local_part(old).numel(),
                old.element_size(),
                new.element_size(),
                old.requires_grad,
                is_expert=old in experts and job.dims.ep > 1,
                is_float8=names[0].removesuffix(".weight") in in_float8,
                is_shared=len(names) > 1,
            )
            self.parameters.append(parameter)
            tracer.log.parameters[tracer.number_of(local_part(new))] = parameter
            if new.requires_grad:
                hook = partial(self._on_gradient, parameter)
                self._hooks.append(new.register_post_accumulate_grad_hook(hook))
        losses = workload.loss.modules() if isinstance(workload.loss, nn.Module) else ()
        for module in (*model.modules(), *losses):
            for name, other in (
                *module.named_buffers("", False),
                *module.named_parameters("", False),
            ):
                if other.is_meta:
                    fake = self._fake(other, other.dtype)
                    is_weight = isinstance(other, nn.Parameter)
                    setattr(
                        module, name, nn.Parameter(fake, other.requires_grad) if is_weight else fake
                    )

    def idle_optimizers(self) -> list[torch.optim.Optimizer]:
        """For a Workload.step. Their `step` only runs its closure, and is recorded later."""
        optimizers = self._optimizers()
        for optimizer in optimizers:
            optimizer.step = lambda closure=None: closure and closure()  # type: ignore[method-assign]
        return optimizers

    def record_update(self, uses_foreach: bool) -> Update:
        """Records the second step, because the first also makes the state."""
        model, log = self._workload.module, self._tracer.log
        for hook in self._hooks:  # the garbage collector cannot see through them
            hook.remove()
        for names in aliases(model):
            self._replace(names, self._original[names[0]].dtype, is_local=True)
        if not (optimizers := self._optimizers()):
            return Update()
        trained = [each for each in model.parameters() if each.requires_grad]
        for optimizer in optimizers:
            vars(optimizer).pop("step", None)  # a factory may return the same one again
            inner = vars(optimizer).get("optim", optimizer)
            for group in inner.param_groups:  # torch's default on a GPU
                if uses_foreach and group.get("foreach", False) is None and not group.get("fused"):
                    group["foreach"] = True
        for parameter in trained:
            if self._job.has_master_copy:
                parameter.grad_dtype = at_least_fp32(parameter.dtype)
            parameter.grad = self._fake(parameter, parameter.grad_dtype or parameter.dtype)
        with self._tracer:
            for phase in (None, "update"):
                log.begin(phase)
                for optimizer in optimizers:
                    optimizer.step()
            log.begin(None)
        state = sum(each.nbytes for each in tensors_in(optimizer_state(optimizers)))
        return Update(log.update, len(trained), sum(map(torch.numel, trained)), state)

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        model = self._workload.module
        trained = [each for each in model.parameters() if each.requires_grad]
        optimizers = build_optimizers(self._workload, trained, self._job)
        names = {id(each): name for name, each in self._replaced}
        for optimizer in optimizers:
            rebind(optimizer, names, list(model.named_parameters()))
        return optimizers

    def _replace(self, names: list[str], dtype: torch.dtype, is_local: bool = False) -> Tensor:
        old = self._original[names[0]]
        fake = self._fake(local_part(old), dtype)
        if isinstance(old, DTensor) and not is_local:
            layout = old.device_mesh, old.placements
            fake = DTensor.from_local(fake, *layout, shape=old.shape, stride=old.stride())
        new = nn.Parameter(fake, old.requires_grad)
        self._replaced.append((names[0], new))
        for name in names:
            set_parameter(self._workload.module, name, new)
        return new

    def _fake(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        with self._tracer.fake_mode:
            return torch.empty(like.shape, dtype=dtype)

    def _on_gradient(self, parameter: Parameter, tensor: Tensor) -> None:
        self._tracer.log.add_gradient(parameter)
