"""The objects behind `@hydra.main`. They are private, but stable throughout Hydra 1.3."""

import copy
from abc import abstractmethod
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, grammar_parser
from omegaconf.base import Metadata
from omegaconf.grammar_parser import OmegaConfGrammarParser

__all__ = ["Callbacks", "Hydra"]


def _copy_metadata(metadata: Metadata, memo: dict[int, Any]) -> Metadata:
    """What copy.deepcopy would give. It takes a quarter of a composition to find that out."""
    copied, cache = object.__new__(type(metadata)), metadata.resolver_cache
    vars(copied).update(vars(metadata), flags=copy.copy(metadata.flags))
    copied.resolver_cache = copy.deepcopy(cache, memo) if cache else defaultdict(dict)
    return copied


Metadata.__deepcopy__ = _copy_metadata  # type: ignore[attr-defined]


class FolderSource(FileConfigSource):
    """Hydra's file source, for a subclass that reads the files itself."""

    @abstractmethod
    def read(self, file: Path) -> ConfigResult: ...

    def load_config(self, config_path: str) -> ConfigResult:
        return self.read(self.file_of(config_path))

    def file_of(self, config_path: str) -> Path:
        return Path(self.path, self._normalize_file_name(config_path))

    def parse_header(self, text: str) -> dict[str, str | None]:
        return self._get_header_dict(text)


def make_search_path(
    source: type[FolderSource], folders: Iterable[tuple[str, Path]]
) -> ConfigSearchPath:
    """Hydra's default path, with these folders (each with a provider name) before the schema."""
    SourcesRegistry.instance().register(source)
    path = create_config_search_path(None)
    assert isinstance(path, ConfigSearchPathImpl)
    for provider, folder in folders:
        path.prepend(provider, f"{source.scheme()}://{folder}", SearchPathQuery(provider="schema"))
    return path


def argument_parser() -> ArgumentParser:
    """Python 3.14 checks each help text as it is added, and fails on Hydra's lazy one."""
    if not (check := getattr(ArgumentParser, "_check_help", None)):
        return get_args_parser()
    ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    try:
        return get_args_parser()
    finally:
        ArgumentParser._check_help = check  # type: ignore[attr-defined]


def override_dirname(overrides: Iterable[Override], options: Mapping[str, Any]) -> str:
    return get_overrides_dirname(list(overrides), **options)


def interpolations(value: Any) -> set[str]:
    """What a plain container refers to: "a.b" for ${a.b}, and "oc.env:" for ${oc.env:NAME}."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return set().union(*map(interpolations, value))
    if isinstance(value, str) and "${" in value:  # OmegaConf parses no other value
        return set(_references(grammar_parser.parse(value)))
    return set()


def _references(tree: Any) -> Iterator[str]:
    if isinstance(tree, OmegaConfGrammarParser.InterpolationNodeContext):
        yield tree.getText().removeprefix("${").removesuffix("}").strip()
    elif isinstance(tree, OmegaConfGrammarParser.InterpolationResolverContext):
        yield f"{tree.resolverName().getText()}:"
    for index in range(tree.getChildCount()):
        yield from _references(tree.getChild(index))


def expand_grid(overrides: list[Override]) -> list[list[str]]:
    """The overrides of each job, in the order of Hydra's basic sweeper."""
    return BasicSweeper.split_arguments(overrides, None)[0]


class _Repository(ConfigRepository):
    def __deepcopy__(self, memo: Any) -> "_Repository":
        """Hydra copies it for each composition, with every stored schema, but only ever replaces
        the copy's list of sources."""
        return copy.copy(self)


class ConfigLoader(ConfigLoaderImpl):
    """Composes each job's config only once.

    Composing takes 0.1 s, and a sweeper would repeat it just to validate the job.
    """

    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self.repository = _Repository(search_path)
        self._known_good: set[tuple[str, ...]] = set()

    def compose_job(self, master: DictConfig, overrides: Sequence[str]) -> DictConfig:
        config = super().load_sweep_config(master, list(overrides))
        self.accept(overrides)
        return config

    def accept(self, overrides: Sequence[str]) -> None:
        self._known_good.add(tuple(overrides))

    def inputs(
        self, config_name: str, overrides: Sequence[str]
    ) -> tuple[list[str], list[tuple[str, ConfigResult]]]:
        """The groups whose default is overridden, and each config that is read with its package."""
        found = self.compute_defaults_list(config_name, list(overrides), RunMode.RUN)
        configs = [
            (each.package or "", config)
            for each in found.defaults
            if each.config_path and (config := self.repository.load_config(each.config_path))
        ]
        return list(found.overrides.override_choices), configs

    def is_group(self, name: str) -> bool:
        return self.repository.group_exists(name)

    def stays_in_its_group(self, group: str, option: str) -> bool:
        """Whether an option's file has no `@package` header, and includes no other file."""
        file = self.repository.load_config(f"{group}/{option}")
        return file is not None and file.header["package"] is None and not file.defaults_list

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
        # --help calls this 80 times, and Hydra would copy its repository for each call.
        if config_name is None and not overrides:
            return self.repository.get_group_options(group_name, results_filter)
        return super().get_group_options(group_name, results_filter, config_name, overrides)
