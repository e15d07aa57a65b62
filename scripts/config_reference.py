"""Regenerates the tables of keys in docs/configuration.md from the schema and its docstrings.

In that page, the text between `<!-- keys: SECTION -->` and `<!-- end -->` is replaced.
"""

import ast
import inspect
import re
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, Field, fields, is_dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from expbench.config.effects import CLUSTER_KEYS
from expbench.config.hardware import Profile
from expbench.config.keys import spell
from expbench.config.limits import BoolOr, EveryNth, ListOf, OneOf, Real, Whole
from expbench.config.schema import GROUPS, Job
from expbench.config.sources import built_in_options

PAGE = Path(__file__).parents[1] / "docs/configuration.md"
TOP_LEVEL = "top level"
SECTIONS: dict[str, Any] = {each.name: each.type for each in fields(Job) if is_dataclass(each.type)}
SECTIONS["hardware"] = Profile  # a Job holds only those of its keys that are set

_BLOCK = re.compile(r"<!-- keys: ([\w ]+) -->\n.*?<!-- end -->", re.DOTALL)
_LARGEST_SHOWN = 100_000  # a higher limit only catches typos


def regenerated(page: str) -> str:
    found, wanted = sorted(_BLOCK.findall(page)), sorted([TOP_LEVEL, *SECTIONS])
    if found != wanted:
        raise SystemExit(f"{PAGE.name} needs one block for each of {wanted}, but has {found}.")
    return _BLOCK.sub(lambda x: f"<!-- keys: {x[1]} -->\n{_section(x[1])}\n<!-- end -->", page)


@cache
def docstrings(cls: type) -> dict[str, str]:
    """Each field's docstring, on one line. Python discards them, so this reads the source."""
    (definition,) = ast.parse(inspect.getsource(cls)).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                found[name] = " ".join(text.split())
    if missing := [each.name for each in fields(cls) if not found.get(each.name)]:
        raise SystemExit(f"{cls.__name__}.{missing[0]} needs a docstring under it.")
    return found


def _section(name: str) -> str:
    if name == TOP_LEVEL:
        return _table(_rows(Job, prefix=""))
    introduction = docstrings(Job)[name]
    if name in GROUPS:
        introduction += f"\nThe options of `{name}=` are {_code(sorted(built_in_options(name)))}."
    return f"{introduction}\n\n{_table(_rows(SECTIONS[name], prefix=f'{name}.'))}"


def _table(rows: Iterable[list[str]]) -> str:
    lines = [["key", "default", "values", "meaning"], ["---"] * 4, *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _rows(cls: Any, prefix: str) -> Iterator[list[str]]:
    for each in fields(cls):
        key = prefix + each.name
        if key in SECTIONS:
            continue
        meaning = _clusters_using(key) + docstrings(cls)[each.name]
        yield [f"`{key}`", _default(each), _values(each.type), meaning]
        if is_dataclass(each.type):
            yield from _rows(each.type, f"{key}.")
        elif get_origin(each.type) is dict and is_dataclass(item := get_args(each.type)[1]):
            yield from _rows(item, f"{key}.NAME.")


def _clusters_using(key: str) -> str:
    for clusters, names in CLUSTER_KEYS.items():
        if key in [f"cluster.{name}" for name in names.split()]:
            return f"*{', '.join(clusters)}:* "
    return ""


def _default(field: Field[Any]) -> str:
    value = field.default if field.default_factory is MISSING else field.default_factory()
    if value is MISSING:
        return "required"
    if value is None:
        return "unset"
    if is_dataclass(value) or value in ([], {}):
        return ""
    if isinstance(value, list):
        return f"`[{', '.join(map(spell, value))}]`"
    return f"`{spell(value)}`"


def _values(hint: Any) -> str:
    if get_origin(hint) is Annotated:
        return _allowed_by(get_args(hint)[1])
    if is_dataclass(hint) or get_origin(hint) is dict:
        return "mapping"
    if get_origin(hint) is list:
        return "list"
    if hint is Any:
        return "text or list"
    return "boolean" if hint in (bool, bool | None) else "text"


def _allowed_by(limit: object) -> str:
    match limit:
        case OneOf(choices=choices):
            return _code(choices)
        case BoolOr(word):
            return f"boolean, or `{word}`"
        case EveryNth():
            return "integer, `off`, `all`, `selective`, `selective_half`"
        case Whole(low, high, word):
            text = f"integer ≥ {low}{_at_most(high)}"
            return f"{text}, or `{word}`" if word else text
        case Real(zero, high):
            return f"number {'≥' if zero else '>'} 0{_at_most(high)}"
        case ListOf(item):
            return f"list of {_allowed_by(item)}"
    return "text"


def _at_most(high: float) -> str:
    return f" and ≤ {high:,.0f}" if high <= _LARGEST_SHOWN else ""


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


if __name__ == "__main__":
    PAGE.write_text(regenerated(PAGE.read_text("utf-8")), "utf-8")
