"""Translating Hydra and OmegaConf exceptions into short messages that name the key and the fix."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    MissingMandatoryValue,
    OmegaConfBaseException,
    ValidationError,
)

from expbench.config.errors import ConfigError, suggest
from expbench.config.validate import unknown_key

_EXPECTED_VALUES = {
    "Integer": "a whole number",
    "Float": "a number",
    "bool": "true or false",
    "incompatible with type hint": "a whole number or auto",
    "not Optional": "a value other than null",
}


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise ConfigError(_explain(error)) from error
    except ValueError as error:  # Hydra raises a few of these for bad overrides
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if not frame.f_globals["__name__"].startswith(("hydra.", "omegaconf.")):
            raise
        raise ConfigError(f"{error}. See `expbench --help`.") from error


def _explain(error: Exception) -> str:
    text = str(error).strip()
    if isinstance(error, MissingConfigException):
        return _missing_file(error)
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read the override {error.override!r}: write KEY=VALUE, and put a value with "
            "special characters in inner quotes, as in \"KEY='VALUE'\"."
        )
    if match := re.match(r"Ambiguous value for argument '(.*)'|Sweep parameters '(.*)' req", text):
        return f"{match[1] or match[2]} is a sweep: add -m."
    if match := re.match(r"Could not override '(.*)'\.", text):
        return str(unknown_key(match[1]))

    if match := re.search(r"Environment variable '(\w+)' not found", text):
        return f"The config takes a value from the variable {match[1]}: export it first."

    cause = error if isinstance(error, OmegaConfBaseException) else error.__context__
    if not isinstance(cause, OmegaConfBaseException):
        return " ".join(text.split("\n\n")[0].split())
    file = re.match(r"In '(.*?)'", text)
    override = re.match(r"Error merging override (.*)", text)
    where = f"In {file[1]}.yaml: " if file else ""
    return where + _bad_value(cause, override[1] if override else str(cause.full_key))


def _bad_value(error: OmegaConfBaseException, subject: str) -> str:
    reason = str(error).splitlines()[0]
    if isinstance(error, ConfigKeyError | ConfigAttributeError):
        return str(unknown_key(str(error.full_key)))
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} has no value: set {error.full_key}=VALUE."
    if isinstance(error, ValidationError):
        if "is not a subclass of Lora" in reason:  # OmegaConf does not say which key it is
            return "model.lora holds other keys. Put a `_target_`'s own lora under model.args."
        if "is not a subclass of" in reason or "to Dict[" in reason:
            return f"{subject}: it holds other keys, so write {error.full_key}.KEY=VALUE."
        for fragment, expected in _EXPECTED_VALUES.items():
            if fragment in reason:
                return f"{subject}: use {expected}."
    return f"{subject}: {reason}."


def _missing_file(error: MissingConfigException) -> str:
    group, _, option = (error.missing_cfg_file or "").rpartition("/")
    if group == "hydra/launcher":
        return OTHER_LAUNCHER
    if group.partition("/")[0] == "model" and re.search(r"\.py\b|:", option):
        return (
            "model= takes the name of a preset. For your own, use model.factory=FILE.py:FUNCTION."
        )
    if group and error.options:
        hint = suggest(option, error.options, prefix=f"{group}=")
        return f"{group}={option} is not an option. {hint}"
    return (
        f"There is no config file {error.missing_cfg_file}.yaml: "
        "name the folder that holds it with --config-dir."
    )


OTHER_LAUNCHER = (
    "expbench has its own Hydra launcher: choose where jobs run with cluster=, as in cluster=slurm."
)
