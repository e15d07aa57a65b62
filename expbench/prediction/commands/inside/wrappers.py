"""Noting a script's DDP or FSDP. Neither does anything here: the simulator adds their work."""

import inspect
from collections.abc import Callable, Collection
from functools import partial, wraps
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from expbench.compat import fake_sharding
from expbench.measure.meters.dtype import DTYPE_NAMES
from expbench.models.nested import map_tensors
from expbench.script.imports import after_import

_DATA_PARALLEL = (
    "nn.DataParallel over several GPUs is not modelled: predict it with world_size=1, or use DDP."
)
_SOME_RANKS = "Its model is replicated or sharded over only some ranks, which is not modelled."
_IGNORED = "FSDP that leaves some parameters unsharded is not modelled."
_MIXED = "It wraps one model in DDP and another in FSDP, which is not modelled."
_DEEPSPEED = "DeepSpeed's engine is not modelled. FSDP is the nearest to its ZeRO-3."
_DTENSORS = "A script's own tensor, context or pipeline parallelism is not modelled."


class Wrappers:
    def __init__(self, stop: Callable[[str], NoReturn], weights_on_gpu: Collection[Tensor]) -> None:
        self._stop, self._weights_on_gpu = stop, weights_on_gpu
        self.loaded_bytes = 0  # of the weights that were on the GPU when the first was wrapped
        self.settings: dict[str, Any] = {}  # of the `parallelism` group
        self.modules: list[nn.Module] = []  # those that are wrapped
        self._synchronizers: list[nn.Module] = []  # DDP, FSDP1 and the units of FSDP2
        self.dtypes: dict[nn.Module, torch.dtype | None] = {}  # of FSDP's units, inner ones first
        self._patch_ddp()
        after_import("torch.distributed.fsdp", self._patch_fsdp)
        after_import("accelerate.utils.fsdp_utils", fake_sharding.skip_broadcast_of_weights)
        self._refuse("deepspeed", "initialize", _DEEPSPEED)
        self._refuse("torch.distributed.tensor.parallel", "parallelize_module", _DTENSORS)
        self._refuse("torch.distributed.tensor.experimental", "context_parallel", _DTENSORS)
        self._refuse("torch.distributed.pipelining", "PipelineStage", _DTENSORS)
        self._patch_data_parallel()

    def synchronizes(self) -> bool:
        """Whether the next backward would reduce the gradients, as it does outside no_sync."""
        return all(getattr(x, "require_backward_grad_sync", True) for x in self._synchronizers)

    def _refuse(self, module_name: str, name: str, reason: str) -> None:
        def patch(module: Any) -> None:
            owner, called = module, name
            if inspect.isclass(getattr(module, name)):
                owner, called = getattr(module, name), "__init__"
            setattr(owner, called, lambda *args, **kwargs: self._stop(reason))

        after_import(module_name, patch)

    def _patch_data_parallel(self) -> None:
        def initialize(wrapper: Any, module: nn.Module, device_ids: Any = None, **_: Any) -> None:
            if len(device_ids or range(torch.cuda.device_count())) > 1:
                self._stop(_DATA_PARALLEL)
            nn.Module.__init__(wrapper)
            wrapper.module, wrapper.device_ids = module, []

        nn.DataParallel.__init__ = initialize  # type: ignore[method-assign, assignment]

    def _patch_ddp(self) -> None:
        def on_hook(ddp: Any, state: Any, hook: Any) -> None:
            kinds = (x for x in ("powersgd", "bf16", "fp16") if x in hook.__name__.lower())
            self.settings["comm_hook"] = next(kinds, "none")

        _replace_constructor(DistributedDataParallel, self._on_ddp)
        DistributedDataParallel.register_comm_hook = on_hook  # type: ignore[method-assign, assignment]
        fake_sharding.make_ddp_pass_through()

    def _on_ddp(self, ddp: Any, given: dict[str, Any]) -> None:
        group: Any = given["process_group"] or dist.group.WORLD
        self._require_all_ranks(group.size())
        fake_sharding.initialize_ddp(ddp, given, group)
        self._note_strategy("ddp")
        self._synchronizers.append(ddp)
        self.modules.append(given["module"])
        self.settings.update(
            data="ddp",
            bucket_cap_mb=given["bucket_cap_mb"],
            bucket_views=given["gradient_as_bucket_view"],
        )

    def _patch_fsdp(self, fsdp: Any) -> None:
        _replace_constructor(fsdp.FullyShardedDataParallel, self._on_fsdp1)
        fake_sharding.make_fsdp1_pass_through(fsdp.FullyShardedDataParallel)
        signature = inspect.signature(fsdp.fully_shard)

        @wraps(fsdp.fully_shard)
        def fully_shard(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return self._on_fsdp2(fsdp, bound.arguments)

        fsdp.fully_shard = fully_shard

    def _on_fsdp1(self, wrapper: Any, given: dict[str, Any]) -> None:
        module, policy = given["module"], given["mixed_precision"]
        strategy = getattr(given["sharding_strategy"], "name", "FULL_SHARD")
        fake_sharding.initialize_fsdp1(wrapper, given)
        if given["ignored_modules"] or given["ignored_states"]:
            self._stop(_IGNORED)
        if isinstance(group := given["process_group"], dist.ProcessGroup):
            self._require_all_ranks(group.size())
        self._synchronizers.append(wrapper)
        replicate = 1
        if "HYBRID" in strategy:
            mesh, on_node = given["device_mesh"], torch.cuda.device_count() or 1
            on_node = group[0].size() if isinstance(group, tuple) else on_node
            replicate = mesh.size(0) if mesh else max(1, dist.get_world_size() // on_node)
        elif strategy == "NO_SHARD":
            replicate = dist.get_world_size()
        self._on_sharding(
            [module],
            has_units=given["auto_wrap_policy"] is not None,
            param_dtype=policy and policy.param_dtype,
            reduce_dtype=policy and policy.reduce_dtype,
            data="fsdp1",
            replicate=replicate,
            reshard_after_forward=strategy in ("FULL_SHARD", "HYBRID_SHARD"),
            offload=bool(given["cpu_offload"] and given["cpu_offload"].offload_params),
        )

    def _on_fsdp2(self, fsdp: Any, given: dict[str, Any]) -> Any:
        unit, mesh, policy = given["module"], given["mesh"], given["mp_policy"]
        modules = [unit] if isinstance(unit, nn.Module) else list(unit)
        if not dist.is_initialized():
            dist.init_process_group()
        self._require_all_ranks(mesh.size() if mesh else dist.get_world_size())
        if given.get("ignored_params"):
            self._stop(_IGNORED)
        if type(given["reshard_after_forward"]) is int:
            self._stop(_SOME_RANKS)
        for module in modules:
            fake_sharding.make_fsdp2_unit(module, fsdp.FSDPModule)
        self._synchronizers += modules
        self._on_sharding(
            modules,
            has_units=False,
            param_dtype=policy.param_dtype,
            reduce_dtype=policy.reduce_dtype,
            data="fsdp",
            replicate=mesh.size(0) if mesh and mesh.ndim == 2 else 1,
            reshard_after_forward=given["reshard_after_forward"] is not False,
            offload=isinstance(given["offload_policy"], fsdp.CPUOffloadPolicy),
        )
        return unit

    def _on_sharding(
        self, modules: list[nn.Module], has_units: bool, param_dtype: Any, **settings: Any
    ) -> None:
        self._note_strategy(settings["data"])
        for module in modules:
            self.dtypes[module] = param_dtype
            if param_dtype:
                module.register_forward_pre_hook(
                    partial(_cast_inputs, param_dtype), with_kwargs=True
                )
        self.modules += modules
        settings["param_dtype"] = DTYPE_NAMES.get(param_dtype)
        settings["reduce_dtype"] = DTYPE_NAMES.get(settings["reduce_dtype"])
        # The first unit is a block. The root and the head are often set up differently.
        self.settings = settings | self.settings
        self.settings["wrap"] = "blocks" if has_units or len(self.modules) > 1 else "root"

    def _note_strategy(self, strategy: str) -> None:
        if not self.settings:
            self.loaded_bytes = sum(weight.nbytes for weight in self._weights_on_gpu)
        if self.settings.get("data", strategy) != strategy:
            self._stop(_MIXED)

    def _require_all_ranks(self, ranks: int) -> None:
        if ranks != dist.get_world_size():
            self._stop(_SOME_RANKS)


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs))


def _replace_constructor(cls: Any, initialize: Callable[[Any, dict[str, Any]], None]) -> None:
    """The class stays, since scripts test for it. `initialize` gets all arguments by name."""
    signature = inspect.signature(cls.__init__)

    @wraps(cls.__init__)
    def constructor(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(wrapper, *args, **kwargs)
        bound.apply_defaults()
        nn.Module.__init__(wrapper)
        initialize(wrapper, bound.arguments)

    cls.__init__ = constructor
