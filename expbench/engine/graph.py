"""A drawing of the plain model's autograd graph."""

import shutil
import subprocess
import sys

from torch import nn

from expbench.engine.skeleton import Forward
from expbench.results.directory import RunDirectory, write_whole

_LAYOUT_TIMEOUT_S = 120


def describe_graph(model: nn.Module, forward: Forward) -> str:
    from torchviz import make_dot

    sys.setrecursionlimit(max(sys.getrecursionlimit(), 100_000))  # it recurses along the model
    return make_dot(forward(), dict(model.named_parameters())).source


def write_graph(source: str, directory: RunDirectory) -> list[str]:
    """Returns a warning if there is no picture."""
    write_whole(directory.path / "graph.dot", source.encode())
    if not shutil.which("dot"):
        return ["graph.dot was not drawn: install Graphviz to get graph.svg too."]
    try:
        picture = subprocess.check_output(
            ["dot", "-Tsvg"], input=source.encode(), timeout=_LAYOUT_TIMEOUT_S
        )
    except subprocess.SubprocessError as error:
        return [f"graph.dot was not drawn ({error}). Try a model with fewer layers."]
    write_whole(directory.path / "graph.svg", picture)
    return []
