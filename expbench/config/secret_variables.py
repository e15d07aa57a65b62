"""Storing a job without its secrets. Each is replaced by Hydra's reference to a variable."""

import copy
import os
import re
import shlex
from dataclasses import dataclass, field
from itertools import chain, count
from operator import attrgetter
from typing import Any

from omegaconf import DictConfig, OmegaConf, read_write

from expbench.config.errors import ConfigError
from expbench.config.keys import updated
from expbench.config.schema import Job
from expbench.system.secrets import (
    HIDDEN,
    MIN_LENGTH,
    Mask,
    Secret,
    hide_secret,
    map_text,
    replace_secrets,
    secrets_in,
)

MAY_HOLD_SECRETS = (
    *("env", "model.args", "model.sizes", "cluster.setup"),
    *("script.command", "script.args", "script.flags"),
    *(f"cluster.{command}_options" for command in ("sbatch", "srun", "mpirun", "ssh")),
)
_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")


@dataclass(frozen=True)
class JobSecrets:
    stored_settings: dict[str, Any] = field(default_factory=dict)  # of the keys that hold any
    variables: dict[str, str] = field(default_factory=dict)  # what those refer to


class SecretVariables:
    """Names the secrets of one command. A variable never stands for two different values."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # by value

    def of_job(self, job: Job) -> JobSecrets:
        found = JobSecrets()

        def reference(secret: Secret) -> str:
            found.variables[self._name(secret)] = secret.value
            return self._reference(secret)

        for key, value in _settings(job).items():
            if (stored := replace_secrets("", value, reference)) != value:
                found.stored_settings[key] = stored
        return found

    def in_config(self, config: Any) -> Any:
        """A container of Hydra's with references in it. Call `of_job` first."""

        def replaced(name: str, text: str) -> str:
            text = self._with_references(name, text)
            for value, variable in self._names.items():  # as in hydra.job.override_dirname
                if len(value) >= MIN_LENGTH:
                    text = text.replace(value, f"${{oc.env:{variable}}}")
            return text

        return map_text("", config, replaced)

    def in_master(self, master: DictConfig) -> DictConfig:
        """A copy of a sweep's config with references in it."""

        def replace_in(node: DictConfig, plain: Any) -> None:
            for name, value in plain.items():
                if isinstance(value, dict):
                    if name != "sweeper":  # it needs its parameters as they are
                        replace_in(node[name], value)
                elif (stored := self.in_config({name: value})[name]) != value:
                    with read_write(node):
                        node[name] = stored

        master = copy.deepcopy(master)
        replace_in(master, OmegaConf.to_container(master))
        return master

    def in_override(self, override: str) -> str:
        key, has_value, value = override.partition("=")
        return key + has_value + self._with_references(key, value)

    def in_command(self, command: list[str]) -> str:
        """A line for a shell, in which each secret is a variable."""
        words = replace_secrets("", command, lambda secret: f"\0{self._name(secret)}\0")
        return re.sub(r"\0(\w+)\0", r"""'"$\1"'""", shlex.join(words))

    def _with_references(self, name: str, text: str) -> str:
        def reference(typed: Secret) -> str:
            values = [re.sub(r"\\(.)", r"\1", typed.value.strip("'\"")), typed.value]
            known = next((each for each in values if each in self._names), values[0])
            return self._reference(Secret(typed.name, known))

        return replace_secrets(name, text, reference)

    def _reference(self, secret: Secret) -> str:
        return f"${{oc.env:{self._name(secret)}}}"

    def _name(self, secret: Secret) -> str:
        """Prefers a variable that holds the secret already, as after model.args.token=$MY_TOKEN."""
        if secret.value not in self._names:
            holding = [
                name
                for name, value in os.environ.items()
                if value == secret.value and name.isidentifier() and secrets_in(name, value)
            ]
            own = [secret.name] if secret.name in holding or not holding else []
            self._names[secret.value] = next(
                name
                for name in chain(own, holding, (f"{secret.name}_{n}" for n in count(2)))
                if os.environ.get(name, secret.value) == secret.value
                and name not in self._names.values()
            )
        return self._names[secret.value]


def with_secrets(stored: Job) -> tuple[Job, JobSecrets]:
    """The job as it was typed, with its secrets from the environment."""
    found, changes = JobSecrets(), {}

    def lookup(reference: re.Match[str]) -> str:
        return found.variables.setdefault(reference[1], os.environ.get(reference[1], ""))

    for key, value in _settings(stored).items():
        if (real := map_text("", value, lambda _, text: _REFERENCE.sub(lookup, text))) != value:
            changes[key], found.stored_settings[key] = real, value
    if missing := [name for name, value in found.variables.items() if not value]:
        raise ConfigError(
            f"Secrets are not stored with a run: export {' and '.join(missing)} first, "
            f"for {' and '.join(changes)}."
        )
    return updated(stored, changes), found


def without_secrets(job: Job) -> Job:
    """The job for display."""
    return updated(job, {key: hide_secret("", value) for key, value in _settings(job).items()})


def hidden_in_override(override: str) -> str:
    """An override for display."""
    key, has_value, value = override.partition("=")
    return key + has_value + replace_secrets(key, value, lambda secret: HIDDEN)


def mask_for(*jobs: Job) -> Mask:
    """Masks the jobs' secrets, and those in the environment of this process."""
    return Mask(secrets_in("", list(map(_settings, jobs))), os.environ)


def _settings(job: Job) -> dict[str, Any]:
    return {key: value for key in MAY_HOLD_SECRETS if (value := attrgetter(key)(job))}
