"""Orders the exchanges of a step, which are the operators that read other programs' units.

A step is bound by the latency of its exchanges. Those that do not depend on each other form a stage, and are in flight
together.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from .. import ir
from ..ir import Node

PRODUCTS = ("matmul", "matmul_grad")
EXCHANGES = (*PRODUCTS, "row_sum", "moments")


def stages(results: Iterable[Node], known: Collection[Node] = ()) -> list[list[Node]]:
    """The exchanges that the results need, each in the earliest stage that has its arguments."""
    depths: dict[Node, int] = {}
    found: list[list[Node]] = []
    for node in ir.topological_order(results, set(known)):
        depth = depths[node] = max((depths.get(arg, 0) for arg in node.args), default=0)
        if node.op in EXCHANGES:
            if depth == len(found):
                found.append([])
            found[depth].append(node)
            depths[node] += 1
    return found


def products(stage: Iterable[Node]) -> list[Node]:
    return sorted((node for node in stage if node.op in PRODUCTS), key=lambda node: node.attr)


def gathers(stage: Sequence[Node]) -> list[list[Node]]:
    """One all-gather carries two numbers for each row: a row's moments, or two sums."""
    sums = [node for node in stage if node.op == "row_sum"]
    return [[node] for node in stage if node.op == "moments"] + [sums[n : n + 2] for n in range(0, len(sums), 2)]


def dependents(results: Iterable[Node], sources: Iterable[Node], known: Collection[Node] = ()) -> Collection[Node]:
    """The sources and the nodes that depend on them, as far as the results need them, each after its arguments."""
    found: dict[Node, None] = {}
    sources = set(sources)
    for node in ir.topological_order(results, set(known)):
        if node in sources or any(arg in found for arg in node.args):
            found[node] = None
    return found.keys()


def fixed_nodes(results: Iterable[Node]) -> set[Node]:
    """The nodes that are the same at every step, and that each program can compute by itself."""
    fixed: set[Node] = set()
    for node in ir.topological_order(results):
        if node.op in ("param", "constant") or (node.args and node.op not in EXCHANGES and fixed.issuperset(node.args)):
            fixed.add(node)
    return fixed
