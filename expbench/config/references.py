"""Validating `file.py:function` and `package.module:function` without importing; loading them."""

import ast
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import PathFinder
from operator import attrgetter
from pathlib import Path
from typing import Any

from expbench.config.errors import ConfigError, suggest
from expbench.config.schema import Job


def job_references(job: Job) -> dict[str, str]:
    """The references to the user's own code that a job runs, by key."""
    model = job.model
    references = {
        "model.factory": model.factory if model.is_custom else None,
        "model.builder": None if model.builder.startswith("expbench.") else model.builder,
        "script.path": None if job.has_workload else job.script.path,
        "compiler.backend": job.compiler.backend if ":" in (job.compiler.backend or "") else None,
    }
    return {key: reference for key, reference in references.items() if reference}


def split(reference: str, key: str = "model.factory") -> tuple[str, str]:
    """The file or module, and the function. A script has none."""
    if key == "script.path":
        if not _is_file(reference):
            raise ConfigError(
                f"script.path={reference}: name one .py file. Its arguments go in script.args. "
                "Put any other command after `--`."
            )
        return reference, ""
    where, _, function = reference.strip().rpartition(":")
    if not where or not all(map(str.isidentifier, function.split("."))):
        raise ConfigError(f"{key}={reference}: write file.py:function or package.module:function.")
    return where, function


def checked_reference(key: str, reference: str) -> str:
    """The reference with its file made absolute. The file is parsed, never imported."""
    where, function = split(reference, key)
    source: Path | None
    if _is_file(where):
        source = Path(where).expanduser().absolute()
        where = str(source)
        if not source.is_file():
            raise ConfigError(f"{key}: there is no file {source}. Give its path from this folder.")
    else:
        source = _find_module(key, where)
    if source is not None:
        try:
            check_defined(key, str(source), source.read_bytes(), function)
        except OSError as error:
            raise ConfigError(f"{key}: cannot read {source}: {error.strerror}.") from None
    return joined(where, function)


def joined(where: str, function: str) -> str:
    return f"{where}:{function}" if function else where


def job_files(job: Job) -> dict[str, str]:
    """The job's references that name a file rather than a module."""
    references = job_references(job).items()
    return {key: each for key, each in references if _is_file(split(each, key)[0])}


def target_reference(target: str) -> str:
    """Hydra's `package.module.Class.method` as `package.module:Class.method`."""
    if ":" in target:
        return target
    names = target.split(".")
    for count in range(len(names) - 1, 0, -1):
        with suppress(ConfigError):
            _find_module("", module := ".".join(names[:count]))
            return f"{module}:{'.'.join(names[count:])}"
    raise ConfigError(
        f"model._target_={target}: there is no module {names[0]} in this folder or installed. "
        "Write module.name."
    )


def source_file(reference: str) -> Path | None:
    """The file that a reference stands for, unless it is part of an installed package."""
    where = reference if _is_file(reference) else reference.rpartition(":")[0]
    if _is_file(where):
        return Path(where)
    module = Path.cwd() / where.replace(".", "/")
    candidates = (module.with_suffix(".py"), module / "__init__.py")
    is_ours = where.startswith("expbench.")
    return next((file for file in candidates if file.is_file() and not is_ours), None)


def source_hashes(job: Job) -> dict[str, str]:
    """The SHA-256 of each of the user's files that a job names. A revision has its commit."""
    files = [] if job.revision else filter(None, map(source_file, job_references(job).values()))
    return {str(file.absolute()): found for file in files if (found := _hash(file))}


def edited_files(hashes: Mapping[str, str]) -> list[str]:
    return [file for file, stored in hashes.items() if _hash(Path(file)) not in (stored, None)]


def _hash(file: Path) -> str | None:
    with suppress(OSError):
        return hashlib.sha256(file.read_bytes()).hexdigest()
    return None


def load_reference(reference: str) -> Callable[..., Any]:
    where, _, function = reference.rpartition(":")
    if not _is_file(where):
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        return attrgetter(function)(importlib.import_module(where))

    path = Path(where).absolute()
    sys.path.insert(0, str(path.parent))  # so that it can import sibling files, as a script can
    name = path.stem.replace(".", "_")
    while (module := sys.modules.get(name)) and getattr(module, "__file__", None) != str(path):
        name += "_"  # a file called random.py must not replace the real one
    if module is None:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return attrgetter(function)(module)


def _is_file(where: str) -> bool:
    return where.endswith(".py")


def _find_module(key: str, module: str) -> Path | None:
    """A module's source file, if it can be found without importing its parent packages."""
    top, *rest = module.split(".")
    spec = None
    if top.isidentifier():
        spec = importlib.util.find_spec(top) or PathFinder.find_spec(top, [str(Path.cwd())])
    for name in rest:
        folders = spec.submodule_search_locations if spec else None
        spec = PathFinder.find_spec(name, list(folders)) if folders else None
    if spec is None:
        raise ConfigError(
            f"{key}: there is no module {module}. Install it, or write file.py:function."
        )
    return Path(spec.origin) if spec.origin and _is_file(spec.origin) else None


@lru_cache  # every job of a sweep asks
def check_defined(key: str, source: str, content: bytes, function: str) -> None:
    """`source` says where the content is from."""
    try:
        tree = ast.parse(content, source)
    except SyntaxError as error:
        raise ConfigError(f"{key}: {source}, line {error.lineno}: {error.msg}.") from None
    except ValueError as error:
        raise ConfigError(f"{key}: cannot read {source} as Python: {error}.") from None

    bound = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            bound.add(node.name)
        elif isinstance(node, ast.alias):
            bound.add(node.asname or node.name)
        elif isinstance(node, ast.Name):
            bound.add(node.id)
    may_bind_anything = bound & {"*", "__getattr__", "globals", "setattr"}
    if function and function.partition(".")[0] not in bound and not may_bind_anything:
        functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
        hint = suggest(function, functions) if functions else "Define it there."
        raise ConfigError(f"{key}: {source} has no function {function}. {hint}")
