"""LoRA, through peft: a transformers model is frozen, and low-rank adapters are trained."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from expbench.config.errors import ConfigError, Conflict, suggest
from expbench.config.schema import Job
from expbench.models.workload import Workload

ALL_LINEAR = "all-linear"


def with_lora(workload: Workload, job: Job) -> Workload:
    model, init_base = workload.module, workload.init_weights
    assert init_base is not None
    layers, options = sorted(set(_layer_names(model))), adapter_options(model, job)
    if not options["target_modules"]:
        raise ConfigError(
            f"peft has no default targets for {job.model.name}: set model.lora.targets to "
            f"{ALL_LINEAR}, or to some of {', '.join(layers)}."
        )
    try:
        config = add_adapters(model, **options)
    except ValueError as error:
        raise ConfigError(_refusal(error, layers, job)) from None

    # peft ignores a target that matches nothing, as long as another matches.
    adapted = [f".{name}" for name, module in model.named_modules() if hasattr(module, "lora_A")]
    for target in job.model.lora.targets:
        if target in config.target_modules and not any(x.endswith(f".{target}") for x in adapted):
            raise ConfigError(_unknown_target(target, layers, job))
    if config.target_parameters and (job.dims.ep > 1 or job.parallelism.data == "fsdp1"):
        raise Conflict(
            "Adapters on experts do not combine with ep or fsdp1: name only attention's layers in "
            "model.lora.targets, or use parallelism=fsdp."
        )
    if config.target_parameters:
        workload.add_caveat(
            "peft adds the experts' adapters to their weights in each forward, so backward "
            "computes those weights' whole gradients. The FLOPs include both."
        )

    def init_weights(model: nn.Module) -> None:
        init_base(model)
        reset_adapters(model)

    return replace(workload, init_weights=init_weights)


def adapter_options(model: Any, job: Job) -> dict[str, Any]:
    """The job's keys as arguments of peft's LoraConfig."""
    try:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULTS
    except ImportError as error:
        raise ConfigError(f"model.lora needs peft ({error}): run `pip install peft`.") from None
    lora, config = job.model.lora, model.config
    # peft would look these up itself, but not for a mixture of experts or beside a vision tower.
    default = DEFAULTS.get(config.model_type) or DEFAULTS.get(config.get_text_config().model_type)
    targets = lora.targets or default
    return {
        "r": lora.rank,
        "target_modules": ALL_LINEAR if targets == [ALL_LINEAR] else targets,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
    }


def add_adapters(model: Any, **options: Any) -> Any:
    """In place, so that the model keeps its class and its modules' names. Returns peft's config."""
    from peft import LoraConfig, inject_adapter_in_model

    # What is frozen already, such as a vision tower, does not run: its adapters would not train.
    frozen = [
        name
        for name, module in model.named_modules()
        if hasattr(module, "weight") and not any(x.requires_grad for x in module.parameters())
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it by itself
        inject_adapter_in_model(LoraConfig(exclude_modules=frozen or None, **options), model)
    return model.peft_config["default"]


def reset_adapters(model: nn.Module) -> None:
    """peft's initialization, for a model that was built on the meta device."""
    for module in model.modules():
        if reset := getattr(module, "reset_lora_parameters", None):
            reset("default", init_lora_weights=True)


def adapter_layers(model: nn.Module) -> list[nn.Module]:
    """FSDP1 needs each as a unit, or it would keep gradients for the frozen weights beside it."""
    adapters = ("lora_A.default", "lora_B.default")
    return [module for name, module in model.named_modules() if name.endswith(adapters)]


def _layer_names(model: nn.Module) -> Iterator[str]:
    """The last part of the name of each layer with a weight matrix."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name.endswith(".weight") and parameter.ndim > 1 and parameter.requires_grad:
            yield name.split(".")[-2]


def _refusal(error: ValueError, layers: list[str], job: Job) -> str:
    targets, reason = job.model.lora.targets, str(error).partition(". ")[0].removesuffix(".")
    if unknown := [x for x in targets if x != ALL_LINEAR and x.split(".")[-1] not in layers]:
        return _unknown_target(unknown[0], layers, job)
    reason = reason.partition("\n")[0]  # it may print a whole module
    return f"peft refuses model.lora.targets ({reason}). Choose from: {', '.join(layers)}."


def _unknown_target(target: str, layers: list[str], job: Job) -> str:
    hint = suggest(target, [*layers, ALL_LINEAR])
    return f"model.lora.targets holds {target}, which is no layer of {job.model.name}. {hint}"
