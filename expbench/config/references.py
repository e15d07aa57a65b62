"""`file.py:function` and `package.module:function`: checked without running them, loaded later."""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from expbench.config.errors import ConfigError, suggest


def checked_reference(key: str, reference: str) -> str:
    """The reference with its file made absolute. The file is parsed, never imported."""
    where, _, function = reference.strip().rpartition(":")
    if not where or not function.isidentifier():
        raise ConfigError(f"{key}={reference}: write file.py:function or package.module:function.")
    source: Path | None
    if _is_file(where):
        source = Path(where).expanduser().absolute()
        where = str(source)
        if not source.is_file():
            raise ConfigError(f"{key}: there is no file {source}. Give its path from this folder.")
    else:
        source = _find_module(key, where)
    if source is not None:
        _check_defined(key, source, function)
    return f"{where}:{function}"


def source_file(reference: str) -> Path | None:
    """The file that a reference stands for, unless it is part of an installed package."""
    where = reference.rpartition(":")[0]
    if _is_file(where):
        return Path(where)
    module = Path.cwd() / where.replace(".", "/")
    candidates = (module.with_suffix(".py"), module / "__init__.py")
    is_ours = where.startswith("expbench.")
    return next((file for file in candidates if file.is_file() and not is_ours), None)


def load_reference(reference: str) -> Callable[..., Any]:
    where, _, function = reference.rpartition(":")
    if not _is_file(where):
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        return getattr(importlib.import_module(where), function)

    path = Path(where).absolute()
    sys.path.insert(0, str(path.parent))  # its neighbours import as they would for a script
    name = path.stem.replace(".", "_")
    while (module := sys.modules.get(name)) and getattr(module, "__file__", None) != str(path):
        name += "_"  # a file called random.py must not replace the real one
    if module is None:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return getattr(module, function)


def _is_file(where: str) -> bool:
    return where.endswith(".py")


def _find_module(key: str, module: str) -> Path | None:
    """A module's source file, if it can be told without importing the packages above it."""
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


def _check_defined(key: str, source: Path, function: str) -> None:
    try:
        tree = ast.parse(source.read_bytes(), str(source))
    except SyntaxError as error:
        raise ConfigError(f"{key}: {source}, line {error.lineno}: {error.msg}.") from None
    except (OSError, ValueError) as error:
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
    if function not in bound and not may_bind_anything:
        functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
        hint = suggest(function, functions) if functions else "Define it there."
        raise ConfigError(f"{key}: {source} has no function {function}. {hint}")
