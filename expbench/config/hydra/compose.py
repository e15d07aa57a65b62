"""Composing jobs with Hydra.

`@hydra.main` makes and overwrites the run directory before the task can check anything, and exits 1
on bad input. So we call the `Hydra` object behind it directly.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hydra import version
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict, read_write

from expbench.compat.hydra_internals import ConfigLoader, Hydra, expand_grid
from expbench.config.errors import ConfigError
from expbench.config.hydra.derive import Deriver, JobConfig
from expbench.config.hydra.explain import OTHER_LAUNCHER, explained
from expbench.config.hydra.quoting import with_quotes
from expbench.config.hydra.search_path import OWN_FOLDERS, reading_from, search_path
from expbench.config.hydra.submitit import refuse_submitit
from expbench.config.hydra.target import with_target
from expbench.config.keys import flatten, parse_override, updated
from expbench.config.revision import find_commit
from expbench.config.schema import CUSTOM_BUILDER, GROUPS, Job
from expbench.config.script_keys import CHANGE_OF
from expbench.config.sources import built_in_options
from expbench.config.stock import default_job
from expbench.config.validate import unchecked_job, validate

MAX_JOBS = 10_000
_FILLED_IN_LATER = (
    "world_size",
    *(f"train.{name}" for name in ("batch_size", "global_batch_size", "seq_len", "microbatches")),
)


@dataclass(frozen=True)
class Composed:
    """One job as Hydra composed it. Each value is validated, but not yet their combination."""

    job: Job
    overrides: list[str]
    flags: list[str]  # the command-line flags that say where its YAML files are
    command: list[str]  # what followed `--`
    directory: Path
    files: dict[str, Any]  # what Hydra would save, by path within the run directory
    config: DictConfig | None  # at 200 KB a job, a sweep keeps it only for Hydra's callbacks


class Composer:
    def __init__(
        self,
        config_name: str | None = None,
        config_path: str | None = None,
        config_dir: str | None = None,
        command: Sequence[str] = (),
    ) -> None:
        """`command` is what follows `--`. It bypasses Hydra, which would read ${...} in it."""
        self.command = list(command)
        version.setbase("1.3")
        _store_schema(is_stock=False)
        self.config_name = config_name or "config"
        given = {
            "--config-name": config_name,
            "--config-path": config_path,
            "--config-dir": config_dir,
        }
        self.flags = [f"{flag}={value}" for flag, value in given.items() if value]
        self._loader = ConfigLoader(search_path(config_path, config_dir))
        self.hydra = Hydra("expbench", self._loader)
        self._deriver = Deriver(self._loader, has_own_files=bool(self.flags))
        self._checked_options: set[tuple[str, str]] = set()

    def master(self, overrides: Sequence[str]) -> DictConfig:
        """The config of a whole command: Hydra's settings, and every value that is not swept."""
        refuse_submitit(overrides)
        with explained():
            master = self.hydra.compose_config(
                self.config_name,
                self.expand_shorthands(overrides),
                RunMode.MULTIRUN,
                with_log_configuration=True,
            )
        if not str(master.hydra.launcher.get("_target_")).endswith(".ExpbenchLauncher"):
            is_chosen = any(override.startswith("hydra/launcher") for override in overrides)
            if is_chosen or master.hydra.runtime.choices["hydra/launcher"] != "basic":
                raise ConfigError(OTHER_LAUNCHER)
            with read_write(master.hydra), open_dict(master.hydra):  # a user's own primary config
                master.hydra.launcher = {"_target_": _LAUNCHER}
        if master.hydra.job.chdir:
            raise ConfigError("hydra.job.chdir cannot take effect: ranks run in this folder.")
        if master.hydra.job.env_set:
            raise ConfigError("hydra.job.env_set does not reach the ranks: use +env.NAME=VALUE.")
        return master

    def expand(self, master: DictConfig) -> list[list[str]] | None:
        """The overrides of every job in a grid; None if the sweeper picks jobs adaptively."""
        sweeper = master.hydra.sweeper
        if not sweeper["_target_"].endswith(".BasicSweeper"):
            return None
        params: Any = OmegaConf.to_container(sweeper)
        lines = [f"{key}={value}" for key, value in (params["params"] or {}).items()]
        with explained():
            parser = OverridesParser.create(self._loader)
            overrides = parser.parse_overrides([*lines, *task_overrides(master)])
            size = 1
            for override in overrides:
                if override.is_discrete_sweep():
                    values = zip(range(MAX_JOBS + 1), override.sweep_iterator(), strict=False)
                    size *= sum(1 for _ in values)
            if not 0 < size <= MAX_JOBS:
                raise ConfigError(f"A sweep holds 1 to {MAX_JOBS:,} jobs: change the swept values.")
            return expand_grid(overrides)

    def job(
        self,
        master: DictConfig,
        overrides: Sequence[str],
        number: int | None,
        folder: str | None = None,
    ) -> Composed:
        """Compose one job. `number` is its index in a sweep, or None for a single run."""
        expanded, config, plain = self.expand_shorthands(overrides), None, None
        with explained():
            if number is not None and not folder:
                plain = self._deriver.derive(expanded, number, sweep_directory(master))
            if plain is None:
                config, plain = self._compose_at_its_revision(master, expanded, number, folder)
                if number is not None:
                    self._deriver.learn(expanded, config, plain)
        self._loader.accept(overrides)

        values, runtime = dict(plain.values), plain.hydra["runtime"]
        for group in GROUPS:
            if option := runtime["choices"].get(group):
                self._refuse_hidden_option(group, option)
                values[group] = values[group] | _name(group, option, values[group], overrides)
        values = self._with_command(values)
        keys = [parse_override(override)[0] for override in overrides]
        job = validate(with_target(values), [*keys, *self._changes_in_files(values, overrides)])
        kept = config if number is None or plain.hydra["callbacks"] else None
        directory = Path(runtime["output_dir"])
        files = _hydra_files(JobConfig(values, self._with_command(plain.unresolved), plain.hydra))
        return Composed(job, list(overrides), self.flags, self.command, directory, files, kept)

    def _changes_in_files(self, values: dict[str, Any], overrides: Sequence[str]) -> set[str]:
        """A user's YAML may give a script a value that is our default. A job.yaml lists its own."""
        script = values.get("script", {})
        is_stored = values.get("parallelism", {}).get("data") == "none"
        if is_stored or not (self.flags and (script.get("path") or script.get("command"))):
            return set()
        return {key for key in self.chosen_keys(overrides) if "." in key and key in CHANGE_OF}

    def _with_command(self, values: dict[str, Any]) -> dict[str, Any]:
        if not self.command:
            return values
        if (script := values.get("script", {})).get("command"):
            raise ConfigError("Give either script.command or a command after `--`, and not both.")
        return values | {"script": script | {"command": self.command}}

    def _compose_at_its_revision(
        self, master: DictConfig, overrides: Sequence[str], number: int | None, folder: str | None
    ) -> tuple[DictConfig, JobConfig]:
        """Composes from the working tree to learn the job's revision, and then from that commit."""
        config, plain = self._compose_job(master, overrides, number, folder)
        if not (self.flags and (revision := plain.values.get("revision"))):
            return config, plain
        job = unchecked_job(with_target(plain.values))
        job = updated(job, {"task": "script"}) if job.script.path else job
        with reading_from(*find_commit(job)):
            config, plain = self._compose_job(master, overrides, number, folder)
        plain.values["revision"] = revision
        return config, plain

    def _compose_job(
        self, master: DictConfig, overrides: Sequence[str], number: int | None, folder: str | None
    ) -> tuple[DictConfig, JobConfig]:
        config = self._compose(master, overrides)
        with read_write(config.hydra), open_dict(config.hydra):
            if number is not None:
                config.hydra.job.num, config.hydra.job.id = number, str(number)
            config.hydra.mode = RunMode.RUN if number is None else RunMode.MULTIRUN
        HydraConfig.instance().set_config(config)  # for ${hydra:...}
        if number is None:
            directory = Path(config.hydra.run.dir).absolute()
        else:
            directory = Path(sweep_directory(master), folder or str(config.hydra.sweep.subdir))
        with read_write(config.hydra), open_dict(config.hydra):
            config.hydra.runtime.output_dir = str(directory)
        _check_references(config)
        values = {str(key): _to_container(config[key]) for key in config if key != "hydra"}
        unresolved: Any = OmegaConf.to_container(config, enum_to_str=True)
        return config, JobConfig(values, unresolved, unresolved.pop("hydra"))

    def chosen_keys(self, overrides: Sequence[str]) -> set[str]:
        """The keys and groups that overrides or the user's files set, even to their defaults."""
        with explained():
            groups, configs = self._loader.inputs(
                self.config_name, self.expand_shorthands(overrides)
            )
        keys = {*groups, *(parse_override(override)[0] for override in overrides)}
        for package, file in configs:
            if file.provider in OWN_FOLDERS:
                values: Any = OmegaConf.to_container(file.config)
                written = flatten(values, prefix=package and f"{package}.")
                keys |= {key for key, value in written.items() if value is not None}
        return keys

    def expand_shorthands(self, overrides: Sequence[str]) -> list[str]:
        """The overrides with their shorthands expanded. Most need our own primary config."""
        overrides = list(map(with_quotes, overrides))
        if self.config_name != "config":
            return list(overrides)
        keys = {parse_override(override)[0] for override in overrides}
        implies_custom = "model.factory" in keys and not keys & {"model", "experiment"}
        # `+experiment=` is a habit from other Hydra apps; our config has that group already.
        expanded = [each[1:] if each.startswith("+experiment=") else each for each in overrides]
        return ["model=custom", *expanded] if implies_custom else expanded

    def _compose(self, master: DictConfig, overrides: Sequence[str]) -> DictConfig:
        """`stock` changes only defaults, so that overrides and YAML files still take precedence.

        It is the default for a script, which is to run as it would under torchrun.
        """
        config = self._loader.compose_job(master, overrides)
        is_chosen = any(parse_override(override)[0] == "stock" for override in overrides)
        named = (OmegaConf.select(config, f"script.{key}") for key in ("path", "command"))
        names_script = (self.command or any(named)) and config.get("task") != "collectives"
        if not (config.get("stock") or (names_script and not is_chosen)):
            return config
        _store_schema(is_stock=True)
        try:
            return self._loader.compose_job(master, overrides)
        finally:
            _store_schema(is_stock=False)

    def _refuse_hidden_option(self, group: str, option: str) -> None:
        """Hydra uses the first file of a given name, and would silently ignore the user's."""
        if (group, option) in self._checked_options:
            return
        sources = [s for s in self._loader.get_sources() if s.is_config(f"{group}/{option}")]
        if len(sources) > 1 and sources[1].provider == "--config-dir":
            file = Path(sources[1].path, group, f"{option}.yaml")
            raise ConfigError(f"{file} is hidden by the built-in {group}={option}: rename it.")
        self._checked_options.add((group, option))


@contextmanager
def own_hydra_state() -> Iterator[None]:
    """Restore Hydra's singletons on exit, so that a calling Hydra app keeps its state."""
    state = GlobalHydra.instance().hydra, HydraConfig.instance().cfg
    try:
        yield
    finally:
        GlobalHydra.instance().hydra, HydraConfig.instance().cfg = state


def task_overrides(master: DictConfig) -> list[str]:
    """With each `${key}` left in, so that it takes the job's value and not the sweep's default."""
    overrides: Any = OmegaConf.to_container(master.hydra.overrides.task)
    return overrides


def sweep_directory(master: DictConfig) -> Path:
    with explained():
        return Path(master.hydra.sweep.dir).absolute()


def _check_references(config: DictConfig) -> None:
    """Refuses ${key} if that key is filled in only later, from the hardware and the model."""
    # A user's own primary config may lack any of these sections.
    sections = [config[key] for key in ("script", "model", "env") if key in config]
    written = repr([OmegaConf.to_container(section) for section in sections])
    for key in (key for key in _FILLED_IN_LATER if f"${{{key}}}" in written):
        if OmegaConf.select(config, key) not in (None, "auto", "max"):
            continue
        is_local = OmegaConf.select(config, "cluster.name", default="local") == "local"
        if not (key == "world_size" and OmegaConf.select(config, "script.path") and is_local):
            raise ConfigError(f"${{{key}}} has no value until the job starts: set {key} too.")
        with open_dict(config):
            config.world_size = 1


def _hydra_files(config: JobConfig) -> dict[str, Any]:
    if (folder := config.hydra["output_subdir"]) is None:
        return {}
    return {
        f"{folder}/config.yaml": config.unresolved,
        f"{folder}/hydra.yaml": {"hydra": config.hydra},
        f"{folder}/overrides.yaml": config.hydra["overrides"]["task"],
    }


_LAUNCHER = "hydra_plugins.expbench_launcher.ExpbenchLauncher"


def _name(
    group: str, option: str, settings: dict[str, Any], overrides: Sequence[str]
) -> dict[str, str]:
    """Label results with the config option that was chosen, so that a label cannot mislead."""
    if group == "hardware":
        is_named = any(parse_override(each)[0] == "hardware.name" for each in overrides)
        return {} if is_named else {"name": option}
    if group == "cluster" or settings.get("library"):  # there the name says what to run
        return {}
    name, key = settings["name"], f"{group}.name"
    if group == "model" and settings["builder"] == CUSTOM_BUILDER:
        return {"name": option if name == "custom" else name}
    if name != option and any(parse_override(override)[0] == key for override in overrides):
        raise ConfigError(f"{key}={name} would only change the label: use {group}={name}.")
    is_copy = name in built_in_options(group) and option not in built_in_options(group)
    return {"name": option} if is_copy else {}


def _store_schema(is_stock: bool) -> None:
    ConfigStore.instance().store("schema", _schema(is_stock), provider="expbench")


@cache
def _schema(is_stock: bool) -> DictConfig:
    """A writable schema: a frozen dataclass would make every key read-only."""
    schema = OmegaConf.structured(default_job(is_stock))
    features = "script", "collectives", "wandb", "predict", "tune", "watch"
    sections = (*GROUPS, "train", "data", *features)
    for node in (schema, schema.model.lora, *(schema[name] for name in sections)):
        OmegaConf.set_readonly(node, None)
    # The model is open for the arguments of a `_target_`. config.validate refuses any others.
    mappings = schema.env, schema.model, schema.model.args, schema.script.flags, schema.hardware
    for mapping in mappings:
        OmegaConf.set_struct(mapping, False)  # new keys need no `+` here
    return schema


def _to_container(value: Any) -> Any:
    """Like OmegaConf.to_container, whose errors do not say which key they are about."""
    if isinstance(value, DictConfig):
        return {key: _to_container(value[key]) for key in value}
    return [_to_container(item) for item in value] if isinstance(value, ListConfig) else value
