"""Where Hydra looks for YAML files, and how it reads them."""

import re
from itertools import takewhile
from pathlib import Path

import yaml
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from expbench.config.errors import ConfigError
from expbench.config.text import read_text

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel; beside it in a checkout.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def search_path(config_path: str | None, config_dir: str | None) -> ConfigSearchPath:
    """--config-path comes before the built-in files and --config-dir after, as in any Hydra app."""
    SourcesRegistry.instance().register(_YamlFolder)
    path = create_config_search_path(None)
    assert isinstance(path, ConfigSearchPathImpl)
    for flag, folder in (
        ("--config-path", config_path),
        ("expbench", BUILT_IN),
        ("--config-dir", config_dir),
    ):
        if folder is None:
            continue
        absolute = Path(folder).expanduser().absolute()
        if not absolute.is_dir():
            raise ConfigError(f"{flag}: there is no folder {absolute}.")
        path.prepend(flag, f"yaml://{absolute}", anchor=SearchPathQuery(provider="schema"))
    return path


class _YamlFolder(FileConfigSource):
    """Hydra's file source, for files as editors save them: it can miss their header."""

    @staticmethod
    def scheme() -> str:
        return "yaml"

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        text = read_text(file)
        try:
            header = self._get_header_dict(_header(text))
            config = OmegaConf.create(text)
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise ConfigError(f"{file}{line} is not valid YAML: {error.problem}.") from None
        except (yaml.YAMLError, OmegaConfBaseException, ValueError, AssertionError) as error:
            reason = (str(error) or "it holds a bare value").splitlines()[0]
            raise ConfigError(f"{file} is not a valid config: {reason}.") from None
        if not isinstance(config, DictConfig):
            raise ConfigError(f"{file} holds a list: write lines of `key: value`.")
        if not config and not header["package"]:  # an empty preset changes nothing
            header["package"] = "_global_"
        return ConfigResult(self.provider, f"yaml://{self.path}", config, header)


def _header(text: str) -> str:
    """The `# @package` line, wherever it stands among the opening comments."""
    opening = takewhile(re.compile(r"\s*(#.*|---\s*|%YAML.*)?").fullmatch, text.splitlines())
    return "\n".join(filter(re.compile(r"\s*#\s*@package\b").match, opening))
