"""A job seen as dotted keys, the way it is written on a command line."""

import json
import re
from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

import msgspec

from expbench.config.schema import Job
from expbench.system.secrets import hide_secret

Settings = TypeVar("Settings")

# Mappings whose keys the user chooses. Each is treated as one value and is not flattened.
_OPEN_MAPPINGS = ("env", "model.args", "model.sizes", "script.flags", "hardware")
# In these keys, config.hydra.quoting quotes numbers and booleans, so that they keep their spelling.
PASSED_ON_AS_TEXT = re.compile(r"[+~]*(script\.(args|command|flags)|env)\b")
LITERAL = r"(?i:[-+]?(?:[\d._]+(?:e[-+]?[\d_]+)?|inf|nan)|true|false)"


def flatten(config: Job | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    # Not msgspec.to_builtins, which omits the keys that a job from an older file left at default.
    for name, value in (as_dict(config) if isinstance(config, Job) else config).items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and key not in _OPEN_MAPPINGS:
            flat.update(flatten(value, prefix=f"{key}."))
        else:
            flat[key] = value
    return flat


def as_dict(job: Job) -> dict[str, Any]:
    """Like dataclasses.asdict, but it shares the values. Copying them would dominate planning."""
    sections = {name: _fields(x) if is_dataclass(x) else x for name, x in _fields(job).items()}
    sections["model"]["sizes"] = msgspec.to_builtins(job.model.sizes)
    sections["model"]["lora"] = _fields(job.model.lora)
    return sections


def _fields(settings: Any) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in settings.__dataclass_fields__}


def updated(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """A copy of frozen settings with some dotted keys changed."""
    result: Any = settings
    for key, value in changes.items():
        name, _, rest = key.partition(".")
        if rest:
            value = updated(getattr(result, name), {rest: value})
        result = replace(result, **{name: value})
    return result


def fingerprint(settings: object, names: str) -> str:
    """A string that is equal for settings that agree on these space-separated fields."""
    return repr([getattr(settings, name) for name in names.split()])


def is_variable_name(name: str) -> bool:
    return name.isascii() and name.isidentifier()


def spell(value: Any) -> str:
    """A value as one would type it in an override."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


@lru_cache(maxsize=4096)
def parse_override(override: str) -> tuple[str, str]:
    """An override's key and value for display: unescaped, and with secrets hidden."""
    key, _, value = shown_override(override).partition("=")
    return key.lstrip("+~"), hide_secret(key, value)


def shown_override(override: str) -> str:
    """An override without the quotes and escapes that were added to it, to be typed again."""
    key, has_value, value = override.partition("=")
    if key.lstrip("+~") == "revision":  # config.hydra.quoting quotes it
        value = value.strip("'")
    elif value in ("True", "False"):  # Hydra's sweeper capitalizes booleans
        value = value.lower()
    elif not value.startswith(("'", '"')):  # it also escapes colons unnecessarily
        value = re.sub(r"(\\\\)|\\(:)", r"\1\2", value)
        value = re.sub(r"\$\\\{(.*?)\\\}", r"${\1}", value)  # and the braces of a reference
    if PASSED_ON_AS_TEXT.match(key):
        value = re.sub(rf"'({LITERAL})'", r"\1", value)
    return key + has_value + value
