"""Building pretrained models from their configs, so that no weights are downloaded or read."""

import inspect
import os
import zipfile
from collections.abc import Callable
from functools import partial, wraps
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader

from expbench.compat.huggingface import built_from_config
from expbench.compat.weightless import FakeTensor
from expbench.models.nested import tensors_in
from expbench.script.changes.hooks import change_arguments
from expbench.script.imports import after_import

Stop = Callable[[str], NoReturn]

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf")
_MAPPED_FROM_BYTES = 2**26
_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
_WITHOUT_WORKERS = {
    "num_workers": 0,
    "prefetch_factor": None,
    "persistent_workers": False,
    "timeout": 0,
    "multiprocessing_context": None,
    "pin_memory": False,
}
_DOWNLOADS = (
    "It would download the weights in {}. Build the model without them, which gives the same step."
)
_QUANTIZED = "The kernels of a quantized model are not modelled."
_SPREAD = "A model that transformers itself spreads over several GPUs is not modelled."
FLASH_AS_SDPA = (
    "transformers' flash attention is taken to be torch's scaled_dot_product_attention, which "
    "also computes on padding, and needs a mask for that or for packed sequences."
)


def load_no_weights(stop: Stop) -> list[str]:
    """Returns a list of caveats, which grows as the script loads its models."""
    caveats: list[str] = []
    after_import("transformers.modeling_utils", partial(_patch_transformers, stop, caveats))
    after_import("diffusers.models.modeling_utils", _patch_diffusers)
    after_import("huggingface_hub.file_download", partial(_patch_hub, stop))
    vars(torch.hub)["download_url_to_file"] = partial(
        _download_url, torch.hub.download_url_to_file, stop
    )
    _patch_checkpoints()
    after_import("safetensors.torch", _patch_safetensors)
    change_arguments(DataLoader, lambda given: given.update(_WITHOUT_WORKERS))
    return caveats


def _patch_transformers(stop: Stop, caveats: list[str], modeling: Any) -> None:
    def from_pretrained(cls: Any, /, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
        config, name = kwargs.pop("config", None), pretrained_model_name_or_path
        default = "auto" if int(version("transformers").partition(".")[0]) >= 5 else torch.float32
        dtype = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None) or default
        attention = kwargs.pop("attn_implementation", None)
        if not hasattr(config, "to_dict"):
            options = {key: x for key, x in kwargs.items() if key != "quantization_config"}
            config = cls.config_class.from_pretrained(config or name, **options)
        if kwargs.get("quantization_config") or getattr(config, "quantization_config", None):
            stop(_QUANTIZED)
        is_spread = kwargs.get("device_map") in ("auto", "balanced", "sequential")
        if kwargs.get("tp_plan") or (is_spread and torch.cuda.device_count() > 1):
            stop(_SPREAD)
        if "flash" in str(attention):
            attention = "sdpa"
            caveats.append(FLASH_AS_SDPA)
        config.name_or_path = str(name)
        own = inspect.signature(cls.__init__).parameters
        arguments = {key: x for key, x in kwargs.items() if key in own}
        model = built_from_config(cls, config, dtype, attention, arguments).eval()
        if kwargs.get("device_map") not in (None, "cpu") and torch.cuda.is_available():
            model.cuda()
        return (model, {}) if kwargs.get("output_loading_info") else model

    modeling.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


def _patch_diffusers(modeling: Any) -> None:
    def from_pretrained(cls: Any, /, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
        options = {key: x for key, x in kwargs.items() if key in _HUB_OPTIONS}
        model = cls.from_config(cls.load_config(pretrained_model_name_or_path, **options))
        return model.to(kwargs.get("torch_dtype") or torch.float32).eval()

    modeling.ModelMixin.from_pretrained = classmethod(from_pretrained)


def _patch_hub(stop: Stop, downloads: Any) -> None:
    download = downloads.hf_hub_download

    @wraps(download)
    def only_if_cached(repo_id: str, filename: str, **kwargs: Any) -> Any:
        if not filename.endswith(_WEIGHTS) or kwargs.get("repo_type") == "dataset":
            return download(repo_id, filename, **kwargs)
        try:
            return download(repo_id, filename, **kwargs | {"local_files_only": True})
        except FileNotFoundError:
            stop(_DOWNLOADS.format(f"{repo_id}/{filename}"))

    downloads.hf_hub_download = only_if_cached


def _download_url(download: Any, stop: Stop, url: str, *args: Any, **kwargs: Any) -> Any:
    if (name := url.partition("?")[0].rpartition("/")[2]).endswith(_WEIGHTS):
        stop(_DOWNLOADS.format(name))
    return download(url, *args, **kwargs)


def _patch_checkpoints() -> None:
    """A mapped file takes no memory until it is read, and a fake weight reads nothing."""
    load = torch.load

    @wraps(load)
    def load_mapped(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(f, str | os.PathLike) and Path(f).stat().st_size > _MAPPED_FROM_BYTES:
            kwargs["mmap"] = zipfile.is_zipfile(f)
        return load(f, "cpu", *args, **kwargs)

    torch.load, torch.save = load_mapped, _only_if_real(torch.save)


def _patch_safetensors(module: Any) -> None:
    module.save_file = _only_if_real(module.save_file)


def _only_if_real(save: Any) -> Any:
    """No file is written that would hold a fake tensor."""

    @wraps(save)
    def save_if_real(*args: Any, **kwargs: Any) -> None:
        given = (*args, *kwargs.values())
        held = [x.state_dict() if isinstance(x, torch.nn.Module) else x for x in given]
        if not any(isinstance(each, FakeTensor) for each in tensors_in(held)):
            save(*args, **kwargs)

    return save_if_real
