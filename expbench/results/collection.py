"""The results under a folder, and each as one flat row."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from expbench.config.errors import ConfigError
from expbench.config.keys import flatten, spell
from expbench.config.schema import GROUPS
from expbench.results.directory import RunDirectory, natural_order
from expbench.results.schema import Result, Timing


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
    """Each is named by its path from the folder. Also returns what could not be read."""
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
        raise ConfigError("\n".join(problems) or empty)
    return results, problems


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


def flat_row(result: Result) -> dict[str, Any]:
    """The same keys for every job: its figures, then its settings."""
    timing, settings = result.step_ms, flatten(result.config)
    del settings["model.sizes"]
    low, high = timing.ci95 if timing and timing.ci95 else (None, None)
    times = {name: getattr(timing, name, None) for name in Timing.__annotations__ if name != "ci95"}
    return {
        "job": result.name,
        "status": result.status,
        **vars(result.throughput),
        **{f"step_ms.{name}": time for name, time in times.items()},
        "step_ms.ci95_low": low,
        "step_ms.ci95_high": high,
        "launches": result.launches_done,
        **{f"phases_ms.{name}": time for name, time in vars(result.phases_ms).items()},
        "memory.peak_bytes": result.memory.peak_bytes,
        "parameters": result.model.parameters,
        **{f"compile.{name}": value for name, value in vars(result.compile).items()},
        **{f"communication.{name}": value for name, value in vars(result.communication).items()},
        "verified": result.verification and result.verification.passed,
        "error": result.error and result.error.message,
        "warnings": " ".join(result.warnings),
        **settings,
    }


def _run_directories(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        if "result.json" in files:
            folders.clear()
            yield Path(parent)
