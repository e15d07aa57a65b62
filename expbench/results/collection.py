"""Loading the results under a folder, and flattening each into one table row."""

import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from expbench.config.errors import ConfigError
from expbench.config.keys import flatten, spell
from expbench.config.schema import GROUPS
from expbench.results.directory import RunDirectory, natural_order
from expbench.results.manifest import WATCH_MANIFEST
from expbench.results.metrics import METRICS
from expbench.results.schema import Result
from expbench.results.units import iso_date


class Results(list[Result]):
    def to_pandas(self) -> Any:
        """A DataFrame with a row for each job and the columns of summary.csv."""
        import pandas

        return pandas.DataFrame(map(flat_row, self))


def load(directory: str | os.PathLike[str]) -> Results:
    """The results under a run or sweep directory, in job order."""
    results, problems = read_folder(Path(directory))
    if problems:
        raise ConfigError(problems[0])
    return results


def read_folder(folder: Path) -> tuple[Results, list[str]]:
    """The results under a folder, and a message for each one that could not be read.

    Each result is named by its path relative to the folder.
    """
    results, problems = Results(), []
    for path in sorted(_run_directories(folder), key=natural_order):
        try:
            results.append(RunDirectory(path).read_result())
        except ConfigError as error:
            problems.append(str(error))
        except OSError as error:
            problems.append(f"Cannot read {error.filename}: {error.strerror}.")
        else:
            results[-1].name = os.path.relpath(path, folder) if path != folder else results[-1].name
    if not results:
        empty = f"There is no result.json under {folder}: name a run or sweep folder."
        raise ConfigError("\n".join([*problems, *watched_runs(folder)]) or empty)
    return results, problems


def watched_runs(folder: Path) -> list[str]:
    """A sentence on each watched run under a folder."""
    return [
        f"{path} is a watched run, which has no result to rank, compare or export. See "
        f"`expbench report {shlex.quote(str(path))}`, or measure its command with `expbench --`."
        for path in sorted(_run_directories(folder, WATCH_MANIFEST), key=natural_order)
    ]


def setting(result: Result, key: str) -> str:
    """The value that an override's key had in this job, whether or not it was overridden."""
    if key in result.overrides:
        return result.overrides[key]
    value: Any = result.config
    for name in (*key.split("."), *(["name"] if key in GROUPS else [])):
        value = value.get(name) if isinstance(value, dict) else None
    return spell(value)


def label(result: Result, keys: Sequence[str]) -> str:
    return " ".join(f"{key}={setting(result, key)}" for key in keys)


def varying_keys(results: Sequence[Result]) -> list[str]:
    keys = dict.fromkeys(key for result in results for key in result.overrides)
    return [key for key in keys if len({setting(result, key) for result in results}) > 1]


def flat_settings(result: Result) -> dict[str, Any]:
    """The settings by dotted key, without model.sizes: other keys hold that preset's values."""
    settings = flatten(result.job)
    del settings["model.sizes"]
    return settings


def flat_row(result: Result) -> dict[str, Any]:
    """A table row with the same keys for every job: its metrics, then its settings."""
    return {
        "job": result.name,
        "status": result.status,
        **{metric.name: metric.value(result) for metric in METRICS if metric.in_csv},
        "error": result.error and result.error.message,
        "warnings": " ".join(result.warnings),
        "started_at": iso_date(result.launches[0].started_at) if result.launches else None,
        **flat_settings(result),
    }


def _run_directories(folder: Path, marker: str = "result.json") -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        if "result.json" in files or WATCH_MANIFEST in files:
            folders.clear()
        if marker in files:
            yield Path(parent)
