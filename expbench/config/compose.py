"""Composing jobs with Hydra.

`@hydra.main` makes and overwrites the run directory before the task can check anything, and exits 1
on bad input. So we drive the `Hydra` object behind it, whose home is private but fixed in 1.3.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict, read_write

from expbench.config.errors import ConfigError
from expbench.config.explain import OTHER_LAUNCHER, explained
from expbench.config.keys import parse_override
from expbench.config.schema import CUSTOM_BUILDER, GROUPS, Job
from expbench.config.sources import BUILT_IN, search_path
from expbench.config.validate import validate

MAX_JOBS = 10_000


@dataclass(frozen=True)
class Composed:
    """One job as Hydra composed it, valid value by value."""

    job: Job
    overrides: list[str]
    flags: list[str]  # that say where its YAML files are
    directory: Path
    files: dict[str, str]  # what Hydra would save, by path within the run directory
    config: DictConfig | None  # at 200 KB a job, a sweep keeps it only for Hydra's callbacks


class Composer:
    def __init__(
        self,
        config_name: str | None = None,
        config_path: str | None = None,
        config_dir: str | None = None,
    ) -> None:
        version.setbase("1.3")
        ConfigStore.instance().store("schema", _schema(), provider="expbench")
        self.config_name = config_name or "config"
        given = {
            "--config-name": config_name,
            "--config-path": config_path,
            "--config-dir": config_dir,
        }
        self.flags = [f"{flag}={value}" for flag, value in given.items() if value]
        self._loader = _Loader(search_path(config_path, config_dir))
        self.hydra = Hydra("expbench", self._loader)

    def master(self, overrides: Sequence[str]) -> DictConfig:
        """The config of a whole command: Hydra's settings, and all that is not swept."""
        with explained():
            master = self.hydra.compose_config(
                self.config_name,
                self._respelled(overrides),
                RunMode.MULTIRUN,
                with_log_configuration=True,
            )
        if not str(master.hydra.launcher.get("_target_")).endswith(".ExpbenchLauncher"):
            if any(override.startswith("hydra/launcher") for override in overrides):
                raise ConfigError(OTHER_LAUNCHER)
            with read_write(master.hydra), open_dict(master.hydra):  # a user's own primary config
                master.hydra.launcher = {"_target_": _LAUNCHER}
        if master.hydra.job.chdir:
            raise ConfigError("hydra.job.chdir cannot take effect: ranks run in this folder.")
        if master.hydra.job.env_set:
            raise ConfigError("hydra.job.env_set does not reach the ranks: use +env.NAME=VALUE.")
        return master

    def expand(self, master: DictConfig) -> list[list[str]] | None:
        """The overrides of every job in a grid; None under a sweeper that decides as it goes."""
        sweeper = master.hydra.sweeper
        if not sweeper["_target_"].endswith(".BasicSweeper"):
            return None
        lines = [f"{key}={value}" for key, value in (sweeper.params or {}).items()]
        with explained():
            parser = OverridesParser.create(self.hydra.config_loader)
            overrides = parser.parse_overrides([*lines, *master.hydra.overrides.task])
            size = 1
            for override in overrides:
                if override.is_discrete_sweep():
                    values = zip(range(MAX_JOBS + 1), override.sweep_iterator(), strict=False)
                    size *= sum(1 for _ in values)
            if not 0 < size <= MAX_JOBS:
                raise ConfigError(f"A sweep holds 1 to {MAX_JOBS:,} jobs: change the swept values.")
            return BasicSweeper.split_arguments(overrides, None)[0]

    def job(self, master: DictConfig, overrides: Sequence[str], number: int | None) -> Composed:
        """One job of a command; `number` is its place in a sweep, or None for a single run."""
        with explained():
            config = self._loader.compose_job(master, self._respelled(overrides))
            with read_write(config.hydra), open_dict(config.hydra):
                if number is not None:
                    config.hydra.job.num, config.hydra.job.id = number, str(number)
                config.hydra.mode = RunMode.RUN if number is None else RunMode.MULTIRUN
            HydraConfig.instance().set_config(config)  # for ${hydra:...}
            if number is None:
                directory = Path(config.hydra.run.dir).absolute()
            else:
                directory = Path(sweep_directory(master), str(config.hydra.sweep.subdir))
            with read_write(config.hydra), open_dict(config.hydra):
                config.hydra.runtime.output_dir = str(directory)
            values = {str(key): _plain(config[key]) for key in config if key != "hydra"}

        for group in GROUPS:
            if option := config.hydra.runtime.choices.get(group):
                self._refuse_hidden_option(group, option)
                _name_after_option(group, option, values[group], overrides)
        job, kept = validate(values), config if number is None or master.hydra.callbacks else None
        return Composed(job, list(overrides), self.flags, directory, _hydra_files(config), kept)

    def _respelled(self, overrides: Sequence[str]) -> list[str]:
        """With what goes without saying in our own primary config."""
        if self.config_name != "config":
            return list(overrides)
        keys = {parse_override(override)[0] for override in overrides}
        implies_custom = "model.factory" in keys and not keys & {"model", "experiment"}
        # `+experiment=` is a habit from other Hydra apps; our config has that group already.
        spelled = [each[1:] if each.startswith("+experiment=") else each for each in overrides]
        return ["model=custom", *spelled] if implies_custom else spelled

    def _refuse_hidden_option(self, group: str, option: str) -> None:
        """Hydra takes the first file of a name, and would pass over the user's in silence."""
        loader = self.hydra.config_loader
        holders = [s for s in loader.get_sources() if s.is_config(f"{group}/{option}")]
        if len(holders) > 1 and holders[1].provider == "--config-dir":
            file = Path(holders[1].path, group, f"{option}.yaml")
            raise ConfigError(f"{file} is hidden by the built-in {group}={option}: rename it.")


@contextmanager
def own_hydra_state() -> Iterator[None]:
    """Hydra keeps its state in singletons: leave them as a calling Hydra app had them."""
    state = GlobalHydra.instance().hydra, HydraConfig.instance().cfg
    try:
        yield
    finally:
        GlobalHydra.instance().hydra, HydraConfig.instance().cfg = state


def sweep_directory(master: DictConfig) -> Path:
    with explained():
        return Path(master.hydra.sweep.dir).absolute()


def _hydra_files(config: DictConfig) -> dict[str, str]:
    folder = config.hydra.output_subdir
    if folder is None:
        return {}
    keys = [str(key) for key in config if key != "hydra"]
    parts = {
        "config.yaml": OmegaConf.masked_copy(config, keys),
        "hydra.yaml": OmegaConf.masked_copy(config, "hydra"),
        "overrides.yaml": config.hydra.overrides.task,
    }
    return {f"{folder}/{name}": OmegaConf.to_yaml(part) for name, part in parts.items()}


_LAUNCHER = "hydra_plugins.expbench_launcher.ExpbenchLauncher"


def _name_after_option(
    group: str, option: str, settings: dict[str, Any], overrides: Sequence[str]
) -> None:
    """Results are labelled with the option that was chosen, so a label cannot mislead."""
    if group == "cluster" or settings.get("library"):  # there the name says what to run
        return
    name, key = settings["name"], f"{group}.name"
    built_in = {file.stem for file in (BUILT_IN / group).iterdir()}
    if group == "model" and settings["builder"] == CUSTOM_BUILDER:
        settings["name"] = option if name == "custom" else name
    elif name != option and any(parse_override(override)[0] == key for override in overrides):
        raise ConfigError(f"{key}={name} would change the label alone: use {group}={name}.")
    elif name in built_in and option not in built_in:
        settings["name"] = option


class _Loader(ConfigLoaderImpl):
    """Composing takes about 0.1 s, and a sweeper asks for each job again, just to see if it can."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._known_good: set[tuple[str, ...]] = set()

    def compose_job(self, master: DictConfig, overrides: Sequence[str]) -> DictConfig:
        config = super().load_sweep_config(master, list(overrides))
        self._known_good.add(tuple(overrides))
        return config

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        if tuple(sweep_overrides) in self._known_good:
            return master_config
        return self.compose_job(master_config, sweep_overrides)

    def get_group_options(
        self,
        group_name: str,
        results_filter: ObjectType | None = ObjectType.CONFIG,
        config_name: str | None = None,
        overrides: list[str] | None = None,
    ) -> list[str]:
        if (
            config_name is None and not overrides
        ):  # as --help asks 80 times; Hydra would copy itself
            return self.repository.get_group_options(group_name, results_filter)
        return super().get_group_options(group_name, results_filter, config_name, overrides)


def _schema() -> DictConfig:
    """The schema as Hydra needs it: a frozen dataclass would make every key read-only."""
    schema = OmegaConf.structured(Job)
    for node in (schema, *(schema[name] for name in (*GROUPS, "train", "collectives", "wandb"))):
        OmegaConf.set_readonly(node, None)
    for mapping in (schema.env, schema.model.args):
        OmegaConf.set_struct(mapping, False)  # new keys need no `+` here
    return schema


def _plain(value: Any) -> Any:
    """Like OmegaConf.to_container, whose errors do not say which key they are about."""
    if isinstance(value, DictConfig):
        return {key: _plain(value[key]) for key in value}
    return [_plain(item) for item in value] if isinstance(value, ListConfig) else value
