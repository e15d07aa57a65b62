"""The code that imports a user's factory and calls it."""

import ast
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from expbench.config.references import load_reference, source_file, split
from expbench.config.schema import Job
from expbench.export.settings import refusal
from expbench.export.source import TAKEN_NAMES, call, is_name, literal
from expbench.models.custom import has_target, takes_batch_size


def factory_code(job: Job) -> str:
    lines = "\n".join(f"    {line}".rstrip() for line in _lines(job))
    return f"def build_model():\n{lines}\n"


def imports_expbench(job: Job) -> bool:
    file = source_file(job.model.factory or "")
    for node in ast.walk(ast.parse(file.read_bytes() if file else "")):
        modules = [getattr(node, "module", None) or ""] if isinstance(node, ast.ImportFrom) else []
        modules += [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if any(module.partition(".")[0] == "expbench" for module in modules):
            return True
    return False


def _lines(job: Job) -> Iterator[str]:
    reference, args = job.model.factory or "", job.model.args
    module, function = split(reference)
    file = Path(module) if module.endswith(".py") else None
    if file:
        yield f"sys.path.insert(0, {literal(str(file.parent))})"
        module = file.stem
    elif source_file(reference):
        yield f"sys.path.insert(0, {literal(str(Path.cwd()))})"
    if file and (module in TAKEN_NAMES or not is_name(module)):
        yield f'spec = spec_from_file_location("model_file", {literal(str(file))})'
        yield "module = sys.modules[spec.name] = module_from_spec(spec)"
        yield "spec.loader.exec_module(module)"
        function = f"module.{function}"
    else:
        yield f"from {module} import {function.partition('.')[0]}"
        yield ""
    given = (
        {"batch_size": "GLOBAL_BATCH_SIZE"} if takes_batch_size(load_reference(reference)) else {}
    )
    if has_target(args):
        yield "return " + _instantiated(function, args, given)
    else:
        yield "return " + call(function, **given, **{str(k): literal(v) for k, v in args.items()})


def _instantiated(function: str, node: Mapping[str, Any], given: Mapping[str, str]) -> str:
    """What Hydra's `instantiate` does with a node."""
    if not node.get("_recursive_", True) or node.get("_convert_", "all") != "all":
        reason = "_recursive_ and _convert_ need Hydra to build the model"
        raise refusal("model.args", reason, "Remove them, or call Hydra inside a factory")
    own = ("_target_", "_args_", "_partial_", "_convert_", "_recursive_")
    keywords = {name: _argument(value) for name, value in node.items() if name not in own}
    arguments = list(map(_argument, node.get("_args_", ())))
    if node.get("_partial_"):
        function, arguments = "partial", [function, *arguments]
    return call(function, *arguments, **(keywords | dict(given)))


def _argument(value: Any) -> str:
    if isinstance(value, Mapping) and "_target_" in value:
        return _instantiated(f"resolve_name({literal(value['_target_'])})", value, {})
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(k)}: {_argument(v)}" for k, v in value.items()) + "}"
    return f"[{', '.join(map(_argument, value))}]" if isinstance(value, list) else literal(value)
