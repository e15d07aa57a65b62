"""Walking autograd's graph."""

from collections.abc import Iterable
from typing import Any

from ...compat.autograd import node_number

_MAX_NODES = 50_000
_NO_NUMBER = 1 << 63  # a leaf's node has a larger number than any other


def nodes_behind(roots: Iterable[Any]) -> list[Any]:
    """Those that operators created, oldest first. Of a huge graph, only the newest part."""
    found: set[Any] = set()
    waiting = sorted((root for root in roots if root is not None), key=node_number)
    while waiting and len(found) < _MAX_NODES:
        node = waiting.pop()
        if node is not None and node not in found and node_number(node) < _NO_NUMBER:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return sorted(found, key=node_number)


def separate_graphs(nodes: list[Any]) -> list[list[Any]]:
    """Divides what `nodes_behind` gives into connected graphs, such as one for each step."""
    leaders = {node: node for node in nodes}

    def leader_of(node: Any) -> Any:
        while leaders[node] is not node:
            leaders[node] = leaders[leaders[node]]
            node = leaders[node]
        return node

    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier in leaders:
                leaders[leader_of(node)] = leader_of(earlier)
    graphs: dict[Any, list[Any]] = {}
    for node in nodes:
        graphs.setdefault(leader_of(node), []).append(node)
    return list(graphs.values())
