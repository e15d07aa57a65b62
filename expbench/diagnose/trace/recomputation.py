"""Finding the forward that activation checkpointing runs again in backward.

An ATen operator has a sequence number only while gradients are enabled. In backward they are
enabled for a recomputation, and by create_graph=True. But after a recomputation, its autograd node
goes on to compute gradients with them disabled, or with reentrant checkpointing to run other nodes.
"""

import numpy as np

from expbench.diagnose.trace.events import Events, Locations, Mask, take
from expbench.diagnose.trace.nesting import Nesting

# Other autograd Functions have a sequence number even while gradients are disabled.
_BUILDS_A_GRAPH = r"^aten::|^CompiledFunction$"


def is_recomputed(operators: Events, locations: Locations) -> Mask:
    nodes = Nesting(operators[operators.is_backward])
    numbered = operators[~operators.is_backward & (operators.link >= 0)]
    numbered = numbered[nodes.encloses(numbered.locations)]
    if not len(numbered):
        return np.zeros(len(locations), bool)
    # For each node: when its numbered operators begin and end.
    first, last = np.full(len(nodes.events), np.inf), np.full(len(nodes.events), -np.inf)
    node = nodes.innermost(numbered.locations)
    np.minimum.at(first, node, numbered.start)
    np.maximum.at(last, node, numbered.end)
    builds_a_graph = node[numbered.has_name(_BUILDS_A_GRAPH)]

    others = operators[~operators.is_backward & (operators.link < 0)]
    node = nodes.innermost(others.locations)
    goes_on = np.append(node[others.start >= take(last, node, np.inf)], nodes.parent)
    # The Python that leads up to the first operator belongs to the recomputation too.
    starts, is_before = nodes.events.start.copy(), others.end <= take(first, node, -np.inf)
    np.maximum.at(starts, node[is_before], others.end[is_before])

    node, instants = nodes.innermost(locations), locations.imag
    is_during = (take(starts, node) <= instants) & (instants < take(last, node))
    return is_during & np.isin(node, builds_a_graph) & np.isin(node, goes_on)
