"""The built-in YAML files, and parsing those of a user."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from expbench.config.errors import ConfigError
from expbench.hardware.devices import find_device

_PACKAGE = Path(__file__).parents[1]
# conf/ is inside the package in a wheel, and beside it in a checkout.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


@cache
def built_in_options(group: str) -> set[str]:
    return {file.stem for file in (BUILT_IN / group).iterdir()}


def built_in_settings(group: str, option: str) -> dict[str, Any]:
    return yaml.safe_load((BUILT_IN / group / f"{option}.yaml").read_bytes())


def built_in_profile(name: str) -> dict[str, Any]:
    """The settings of its file, and the specifications of the device that the file names."""
    settings = built_in_settings("hardware", name)
    device = find_device(settings.get("device_name") or "")
    return (device.specification() if device else {}) | settings


def parse_config(text: str, file: Path) -> DictConfig:
    with explaining(file):
        config = deepcopy(_parsed(text))
    if not isinstance(config, DictConfig):
        raise ConfigError(f"{file} holds a list: write lines of `key: value`.")
    return config


@lru_cache(maxsize=64)  # each composition reads the same files again
def _parsed(text: str) -> DictConfig | ListConfig:
    return OmegaConf.create(text)


@contextmanager
def explaining(file: Path) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{file}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, AssertionError) as error:
        reason = (str(error) or "it holds a single value, not keys").splitlines()[0]
        raise ConfigError(f"{file} is not a valid config: {reason}.") from None
