"""LoRA, through peft: a transformers model is frozen, and low-rank adapters are trained."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from typing import Any

from torch import nn

from expbench.config.errors import ConfigError, suggest
from expbench.config.schema import Job
from expbench.models.workload import Workload

ALL_LINEAR = "all-linear"


def with_lora(workload: Workload, job: Job) -> Workload:
    model, lora, init_base = workload.module, job.model.lora, workload.init_weights
    assert init_base is not None
    try:
        import_module("peft")
    except ImportError as error:
        raise ConfigError(f"model.lora needs peft ({error}): run `pip install peft`.") from None

    layers = sorted(set(_layer_names(model)))
    try:
        config = add_adapters(model, **adapter_options(job))
    except ValueError as error:
        raise ConfigError(_refusal(job, layers, error)) from None
    # peft ignores a target that matches nothing, as long as another matches.
    adapted = [f".{name}" for name, module in model.named_modules() if hasattr(module, "lora_A")]
    for target in lora.targets:
        if target in config.target_modules and not any(x.endswith(f".{target}") for x in adapted):
            raise ConfigError(_unknown_target(target, layers, job))

    def init_weights(model: nn.Module) -> None:
        init_base(model)
        reset_adapters(model)

    return replace(workload, init_weights=init_weights)


def adapter_options(job: Job) -> dict[str, Any]:
    """The job's keys as arguments of peft's LoraConfig."""
    lora = job.model.lora
    return {
        "r": lora.rank,
        "target_modules": ALL_LINEAR if lora.targets == [ALL_LINEAR] else lora.targets or None,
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


def _layer_names(model: nn.Module) -> Iterator[str]:
    """The last part of the name of each layer with a weight matrix."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name.endswith(".weight") and parameter.ndim > 1 and parameter.requires_grad:
            yield name.split(".")[-2]


def _refusal(job: Job, layers: list[str], error: ValueError) -> str:
    targets, reason = job.model.lora.targets, str(error)
    choices = f"{ALL_LINEAR}, or to some of {', '.join(layers)}"
    if not targets:
        return f"peft has no default for {job.model.name}: set model.lora.targets to {choices}."
    if "not found in the base model" in reason:
        return _unknown_target(targets[0], layers, job)
    first_sentence = " ".join(reason.split()).partition(". ")[0].removesuffix(".")
    if len(first_sentence) > 200:  # it prints the whole module
        first_sentence = "One of them is not a single layer"
    return f"peft refuses model.lora.targets ({first_sentence}): set it to {choices}."


def _unknown_target(target: str, layers: list[str], job: Job) -> str:
    hint = suggest(target, [*layers, ALL_LINEAR])
    return f"model.lora.targets holds {target}, which is no layer of {job.model.name}. {hint}"
