"""Writing Python as a person would: literals, imports, and lines of at most 100 characters."""

import ast
import json
import keyword
import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

SECRET_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
# A file of such a name hides a module that the script needs, or is hidden by it.
TAKEN_NAMES = {"torch", "numpy", "transformers", *sys.stdlib_module_names}
_WIDTH = 100
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')

_MODULES = {name: name for name in ("argparse", "ctypes", "gc", "math", "os", "random", "re")}
_MODULES |= {name: name for name in ("sys", "time", "torch", "transformers")}
_MODULES |= {"np": "numpy", "dist": "torch.distributed", "F": "torch.nn.functional"}
_MEMBERS = {
    "collections.abc": "Callable",
    "contextlib": "nullcontext suppress",
    "dataclasses": "replace",
    "fnmatch": "fnmatchcase",
    "functools": "cache partial",
    "importlib.util": "module_from_spec spec_from_file_location",
    "itertools": "chain count islice pairwise",
    "pathlib": "Path",
    "pkgutil": "resolve_name",
    "typing": "Any",
    "torch": "Tensor nn",
    "torch.distributed.algorithms.ddp_comm_hooks": "default_hooks powerSGD_hook",
    "torch.distributed.device_mesh": "DeviceMesh init_device_mesh",
    "torch.distributed.fsdp": "CPUOffloadPolicy FullyShardedDataParallel MixedPrecision "
    "MixedPrecisionPolicy ShardingStrategy fully_shard",
    "torch.distributed.fsdp.sharded_grad_scaler": "ShardedGradScaler",
    "torch.distributed.fsdp.wrap": "CustomPolicy",
    "torch.distributed.optim": "ZeroRedundancyOptimizer",
    "torch.distributed.tensor": "DTensor Partial Placement Replicate Shard distribute_tensor",
    "torch.distributed.tensor.parallel": "ColwiseParallel RowwiseParallel SequenceParallel "
    "loss_parallel parallelize_module",
    "torch.nn.attention": "SDPBackend sdpa_kernel",
    "torch.nn.parallel": "DistributedDataParallel",
    "torch.overrides": "TorchFunctionMode",
    "torch.utils.checkpoint": "CheckpointPolicy checkpoint create_selective_checkpoint_contexts",
    "torch.utils.data": "DataLoader DistributedSampler",
}


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["literal"] = literal
    environment.globals["call_of"] = call
    return environment.get_template(f"{template}.jinja").render(**values)


def literal(value: Any) -> str:
    """A setting as an expression. A stored secret is read from its environment variable."""
    if isinstance(value, str):
        pieces = enumerate(SECRET_REFERENCE.split(value))
        parts = [f'os.environ["{x}"]' if index % 2 else _string(x) for index, x in pieces if x]
        return " + ".join(parts) or '""'
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(literal, value)) + "]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)


def call(function: str, /, *arguments: str, **keywords: str | None) -> str:
    """A call, from expressions. A keyword whose expression is None is left out."""
    given = {name: value for name, value in keywords.items() if value is not None}
    named = [
        f"{name}={value}" if is_name(name) else f"**{{{_string(name)}: {value}}}"
        for name, value in given.items()
    ]
    return f"{function}({', '.join([*arguments, *named])})"


def is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


def attribute(root: str, path: str) -> str:
    """The expression for a submodule."""
    if all(map(is_name, path.split("."))):
        return f"{root}.{path}"
    return f"{root}.get_submodule({_string(path)})" if path else root


def module_text(docstring: Iterable[str], before_torch: Iterable[str], body: str) -> str:
    """A whole file, with the imports that it uses. `before_torch` runs before torch is imported."""
    early = "\n".join(before_torch)
    standard, others = _imports(f"{early}\n{body}")
    text = "\n\n".join(filter(None, [standard, early, others, body.strip()]))
    text = "\n".join(part for line in text.split("\n") for part in _wrapped(line))
    text = re.sub(r"\n{3,}", "\n\n", text)
    text = re.sub(r"\n+((?:[@#].*\n)*(?:def|class|if) )", r"\n\n\n\1", text)
    text = re.sub(r"(\n .*)\n\n(?=\S)", r"\1\n\n\n", text)  # after a definition too
    described = "\n".join(_string(line)[1:-1].replace('\\"', '"') for line in docstring)
    described = described.replace('"""', '\\"\\"\\"')
    return f'"""{described}\n"""\n\n{text}\n'


def _string(text: str) -> str:
    escaped = (
        json.dumps(x, ensure_ascii=False)[1:-1] if x.isprintable() else repr(x)[1:-1] for x in text
    )
    return f'"{"".join(escaped)}"'


def _imports(code: str) -> tuple[str, str]:
    """The standard library's and the others, in isort's order."""
    used = {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}
    lines = defaultdict(list)
    for name, module in sorted(_MODULES.items(), key=lambda item: item[1]):
        if name in used:
            alias = f" as {name}" if name != module else ""
            lines[_is_standard(module)].append(f"import {module}{alias}")
    for module, members in sorted(_MEMBERS.items()):
        if names := [name for name in members.split() if name in used]:
            line = f"from {module} import {', '.join(names)}"
            if len(line) > _WIDTH:
                line = f"from {module} import (\n" + "".join(f"    {x},\n" for x in names) + ")"
            lines[_is_standard(module)].append(line)
    return "\n".join(lines[True]), "\n".join(lines[False])


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def _wrapped(line: str) -> Iterator[str]:
    """Splits a long line at its last brackets, as ruff's formatter would."""
    outline = _outline(line)
    groups = list(re.finditer(r"[(\[{](_+)[)\]}]", outline))
    if len(line) <= _WIDTH or "#" in outline or not groups:
        yield line
        return
    start, end = groups[-1].span(1)
    indent = " " * (len(line) - len(line.lstrip()))
    body, inside = line[start:end], _outline(line[start:end])
    is_comprehension = " for " in inside
    is_collection = line[start - 1] != "(" or line[start - 2] == " "
    if len(f"{indent}    {body}") <= _WIDTH and (is_comprehension or not is_collection):
        parts = [body]
    else:
        separator = r" (?=for |if )" if is_comprehension else "(?<=,) "
        cuts = [-1, *(found.start() for found in re.finditer(separator, inside)), len(body)]
        parts = [body[cuts[index] + 1 : cut] for index, cut in enumerate(cuts[1:])]
        if not is_comprehension and len(parts) > 1:
            parts[-1] += ","
    yield line[:start]
    for part in parts:
        yield from _wrapped(f"{indent}    {part}")
    yield indent + line[end:]


def _outline(code: str) -> str:
    """The code, with strings and all that is inside brackets overwritten by underscores."""
    depth, kept = 0, []
    for character in _STRING.sub(lambda found: "_" * len(found[0]), code):
        depth -= character in ")]}"
        kept.append("_" if depth > 0 else character)
        depth += character in "([{"
    return "".join(kept)
