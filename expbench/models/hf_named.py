"""Any transformers text, vision or speech model, by its name on the hub or its folder."""

import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.nn.utils.parametrize import is_parametrized
from transformers import AutoConfig

from expbench.compat.huggingface import model_class
from expbench.config.errors import ConfigError, Conflict
from expbench.config.schema import Job
from expbench.models import hf_tasks
from expbench.models.deferred import DeferredTensors
from expbench.models.hf_config import override, sub_configs
from expbench.models.hf_tiny import shrink
from expbench.models.huggingface import initialized_only_once, parameters_on_meta
from expbench.models.workload import Workload

_TOWERS = {"vision_config": "vision", "vq_config": "vision", "audio_config": "audio"}
IN_A_TOWER = re.compile(
    r"vision|visual|image|video|audio|multi_modal|vqmodel|projector|connector|aligner|merger"
)
_FROM_A_BAD_CONFIG = AssertionError, AttributeError, LookupError, TypeError, ValueError
_COMPLETE_IT = "A field of its config is missing or does not fit the others: set it in model.args"
_USUAL_IMAGE_SIZE = 224  # for convolutional models, which accept any size


def build(job: Job) -> Workload:
    config = _config(job)
    auto_class, as_workload = _task(config, job.model.name)
    if job.model.pretrained:
        model = auto_class.from_pretrained(job.model.name, config=config, dtype=torch.float32)
    else:
        model = _untrained(auto_class, config, job)
    workload = as_workload(model.train(), job)
    if as_workload in (hf_tasks.causal_lm, hf_tasks.masked_lm, hf_tasks.seq2seq_lm):
        _leave_out_towers(workload, config)
    drops_layers = (
        getattr(config, "layerdrop", 0) > 0 and auto_class is transformers.AutoModelForCTC
    )
    if drops_layers and "layerdrop" not in job.model.args:
        workload.add_caveat(
            f"layerdrop={config.layerdrop} was turned off, so that every step and rank does the "
            "same work. Set model.args.layerdrop to keep it."
        )
        config.layerdrop = model.config.layerdrop = 0.0

    positions = getattr(config, "max_position_embeddings", None)
    if workload.tokens_per_sample and positions and 0 < positions < job.seq_len:
        raise Conflict(
            f"train.seq_len={job.seq_len} is more than {job.model.name}'s {positions} positions: "
            f"use train.seq_len={positions}."
        )
    return workload


def _untrained(auto_class: Any, config: Any, job: Job) -> Any:
    """On the meta device, but for the weights that transformers cannot initialize later."""
    try:
        with parameters_on_meta(), DeferredTensors():
            model = auto_class.from_config(config, dtype=torch.float32)
    except (ImportError, *_FROM_A_BAD_CONFIG) as error:
        fix = "Install what it asks for" if isinstance(error, ImportError) else _COMPLETE_IT
        raise ConfigError(
            f"transformers cannot build model.name={job.model.name} at model.size="
            f"{job.model.size} ({type(error).__name__}: {' '.join(str(error).split())}). {fix}."
        ) from None
    if any(map(is_parametrized, model.modules())):
        return auto_class.from_config(config, dtype=torch.float32)
    if kinds := initialized_only_once(model):
        with parameters_on_meta(apart_from=kinds):
            return auto_class.from_config(config, dtype=torch.float32)
    return model


def freeze_towers(model: torch.nn.Module) -> list[torch.Tensor]:
    """The batch is text alone, and data parallelism would wait for these weights' gradients."""
    frozen = [x for name, x in model.named_parameters() if IN_A_TOWER.search(name)]
    return [parameter.requires_grad_(False) for parameter in frozen]


def _leave_out_towers(workload: Workload, config: Any) -> None:
    parts = config, *sub_configs(config).values()  # an encoder may hold the tower
    towers = [kind for name, kind in _TOWERS.items() for x in parts if name in sub_configs(x)]
    if not towers:
        return
    frozen = freeze_towers(workload.module)
    held = f" Its {sum(map(torch.numel, frozen)):,} parameters are frozen, and still take memory."
    workload.add_caveat(
        f"The {' and '.join(dict.fromkeys(towers))} tower is left out: the batch is text alone, so "
        f"the time and FLOPs are the language model's.{held if frozen else ''} To run it, give the "
        "model inputs of your own with model=custom."
    )


def _config(job: Job) -> Any:
    try:
        config = AutoConfig.from_pretrained(job.model.name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"model.name={job.model.name} could not be read: {reason}\n"
            "Give a name on the hub, or a folder that holds config.json."
        ) from None
    except Exception as error:  # the config's own validation
        reason = " ".join(str(error).split())
        raise ConfigError(
            f"The config of model.name={job.model.name} is invalid: {reason}"
        ) from None
    if job.model.size == "tiny":
        try:
            shrink(config)
        except Exception as error:
            raise ConfigError(
                f"model.size=tiny does not fit a {config.model_type} config "
                f"({' '.join(str(error).split())}): shrink model.size=full with model.args."
            ) from None
    override(config, job.model.args)
    return config


def _task(config: Any, name: str) -> tuple[Any, Callable[[Any, Job], Workload]]:
    """Chooses the published model's head if we can train it, and otherwise its pretraining head."""

    def classification(model: Any, job: Job) -> Workload:
        size = getattr(config, "image_size", None) or _USUAL_IMAGE_SIZE
        return hf_tasks.image_classification(model, job, size)

    tasks = {
        transformers.AutoModelForSeq2SeqLM: hf_tasks.seq2seq_lm,
        transformers.AutoModelForMaskedLM: hf_tasks.masked_lm,
        transformers.AutoModelForCausalLM: hf_tasks.causal_lm,
        transformers.AutoModelForImageClassification: classification,
        transformers.AutoModelForSpeechSeq2Seq: hf_tasks.speech_seq2seq,
        transformers.AutoModelForCTC: hf_tasks.speech_ctc,
    }
    classes = {auto: found for auto in tasks if (found := model_class(auto, config))}
    if config.is_encoder_decoder:  # as a causal language model, only its decoder would train
        whole = (transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForSpeechSeq2Seq)
        classes = {auto: found for auto, found in classes.items() if auto in whole}
    elif not classes and _runs_without_images(config):
        return transformers.AutoModelForImageTextToText, hf_tasks.causal_lm
    if not classes:
        raise ConfigError(
            f"model.name={name} is a {config.model_type} model, which is not trained on text or "
            "speech or to classify images. Give it inputs and a loss of your own with model=custom."
        )
    published = config.architectures or ()
    auto = max(classes, key=lambda auto: getattr(classes[auto], "__name__", "") in published)
    return auto, tasks[auto]


def _runs_without_images(config: Any) -> bool:
    found = model_class(transformers.AutoModelForImageTextToText, config)
    return getattr(found, "main_input_name", None) == "input_ids"
