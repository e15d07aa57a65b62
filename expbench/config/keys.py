"""A job seen as dotted keys, the way it is written on a command line."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from expbench.config.schema import Job

Settings = TypeVar("Settings")

# Mappings whose keys are the user's own, so that they count as one value.
_OPEN_MAPPINGS = ("env", "model.args", "model.sizes")
_SECRET_NAME = re.compile(
    r"SECRET|PASSWORD|PASSWD|CREDENTIAL|TOKEN$|(^|[_.])(API|ACCESS|PRIVATE)_?KEY"
    r"|(^|[_.])(KEY|PASS|AUTH|PAT)$",
    re.IGNORECASE,
)
_URL_WITH_PASSWORD = re.compile(r"://[^/\s]+@")
HIDDEN = "<hidden>"


def flatten(config: Job | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in msgspec.to_builtins(config).items():
        key = prefix + name
        if isinstance(value, dict) and key not in _OPEN_MAPPINGS:
            flat.update(flatten(value, prefix=f"{key}."))
        else:
            flat[key] = value
    return flat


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
    """Equal for settings that agree on these fields."""
    return repr([getattr(settings, name) for name in names.split()])


def is_variable_name(name: str) -> bool:
    return name.isascii() and name.isidentifier()


def spell(value: Any) -> str:
    """A value as one would type it in an override."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def hide_secret(name: str, value: Any) -> Any:
    if isinstance(value, str):
        names = [name, *re.findall(r"([\w-]{1,64})\s*[:=]", value)]  # as in `export HF_TOKEN=...`
        is_secret = any(_SECRET_NAME.search(each.replace("-", "_")) for each in names)
        return HIDDEN if is_secret or _URL_WITH_PASSWORD.search(value) else value
    if isinstance(value, list):
        return [hide_secret(name, item) for item in value]
    if isinstance(value, dict):
        return {key: hide_secret(str(key), item) for key, item in value.items()}
    return value


def without_secrets(job: Job) -> Job:
    """The job as it may appear in results, which get shared."""
    hidden = {"env": hide_secret("", job.env), "model.args": hide_secret("", job.model.args)}
    for name in ("setup", "sbatch_options", "srun_options", "mpirun_options"):
        hidden[f"cluster.{name}"] = hide_secret("", getattr(job.cluster, name))
    return updated(job, hidden)


def parse_override(override: str) -> tuple[str, str]:
    """An override's key and value, fit to be shown."""
    key, _, value = override.partition("=")
    key = key.lstrip("+~")
    if value in ("True", "False"):  # as Hydra's sweeper respells them
        value = value.lower()
    elif not value.startswith(("'", '"')):  # and escapes a colon, which needs none
        value = re.sub(r"(\\\\)|\\(:)", r"\1\2", value)
    return key, hide_secret(key, value)


def shown_override(override: str) -> str:
    """With its + or ~, so that it can be typed again."""
    key, has_value, _ = override.partition("=")
    return key + has_value + parse_override(override)[1]
