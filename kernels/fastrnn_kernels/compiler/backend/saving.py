"""Chooses which values the forward pass saves, so that the two passes move the fewest bytes.

The backward pass reads some values that need no gradient: the residuals. It recomputes them from the saved values while
it waits for an exchange. The cheapest values to save are a minimum cut between what cannot be recomputed and the
residuals, as in torch.compile's partitioner.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import reduce

import torch

from .. import ir
from ..ir import Node
from . import schedule
from .gradient import Graph


def residuals(gradients: Sequence[Node]) -> list[Node]:
    """The values that change from step to step, need no gradient, and are read by a node that does."""
    order = ir.topological_order(gradients)
    waiting = schedule.dependents(gradients, [x for x in order if x.op in ("d_state", "d_output", "matmul_grad")])
    read = dict.fromkeys([*(arg for node in waiting for arg in node.args), *gradients])
    others = schedule.fixed_nodes(gradients).union(waiting)
    return [node for node in read if node not in others]


def storage_dtypes(
    graph: Graph, product: torch.dtype, inputs: Sequence[torch.dtype], params: Sequence[torch.dtype]
) -> dict[Node, torch.dtype]:
    """The dtype in which each value would be saved: the one that torch would give it, with the states in fp32.

    Columns cost next to nothing, and values that only the gradient has may be out of fp16's range. Both stay in fp32.
    """
    dtypes: dict[Node, torch.dtype] = {}
    for node in ir.topological_order(graph.forward):
        if node.op in ("input", "param"):
            dtypes[node] = (inputs if node.op == "input" else params)[node.attr[0]]
        elif node.op in ("state", "matmul"):
            dtypes[node] = product if node.op == "matmul" else torch.float32
        else:
            dtypes[node] = reduce(torch.promote_types, [dtypes[arg] for arg in node.args], torch.bool)
    typed = {node: dtype for node, dtype in dtypes.items() if node.width and dtype.is_floating_point}
    return defaultdict(lambda: torch.float32, typed)


def choose_saved(needed: Sequence[Node], dtypes: dict[Node, torch.dtype], in_memory: Collection[Node]) -> list[Node]:
    """The values from which the needed ones follow. Those `in_memory` cost a load, and the rest a store too."""

    def cost(node: Node) -> float:
        if node in in_memory:
            return node.width * dtypes[node].itemsize or 1
        return math.inf if node.is_bool else 2 * node.width * dtypes[node].itemsize or 1

    return cheapest_cut(needed, _cannot_be_recomputed, cost)


def cheapest_cut(needed: Sequence[Node], is_root: Callable[[Node], bool], cost: Callable[[Node], float]) -> list[Node]:
    """The values of least cost from which the needed ones follow, without computing a root.

    Among cuts of equal cost it takes the earliest, because rounding a pre-activation loses less than rounding a gate.
    """
    fixed = schedule.fixed_nodes(needed)
    roots = [node for node in ir.topological_order(needed, fixed) if is_root(node)]
    computed = ir.topological_order(needed, {*fixed, *roots})
    read = {*needed, *(arg for node in computed for arg in node.args)}
    roots = [node for node in roots if node in read]

    import networkx  # type: ignore[import-untyped]  # here, because importing it is slow

    # Each value is an edge from its "out" to its "in", whose capacity is the cost of saving it. The other edges have no
    # limit. They all point back in time, because networkx finds the cut that is nearest to where the flow ends.
    network = networkx.DiGraph()
    network.add_nodes_from(["needed", "roots"])
    for node in (*roots, *computed):
        network.add_edge((node, "out"), (node, "in"), capacity=cost(node))
    network.add_edges_from(("needed", (node, "out")) for node in needed)
    network.add_edges_from(((node, "in"), (arg, "out")) for node in computed for arg in node.args)
    network.add_edges_from(((node, "in"), "roots") for node in roots)
    _, (_, early) = networkx.minimum_cut(network, "needed", "roots")
    return [node for node in (*roots, *computed) if (node, "in") in early and (node, "out") not in early]


def _cannot_be_recomputed(node: Node) -> bool:
    """A value less its row's mean is among these, because rounding the value first could lose all of the difference."""
    if node.op == "sub" and (mean := node.args[1]).op == "item":
        return mean.attr == 0 and mean.args[0].op == "moments"
    return node.op in ("state", "input", "item", "row_sum")
