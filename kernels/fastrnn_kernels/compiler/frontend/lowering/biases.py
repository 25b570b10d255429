"""Moves biases into the products that torch computes before the loop, where adding them costs nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ... import ir
from ...ir import Node
from ..aten.graph import Kind, Value
from . import draft


def gemm_of(projection: Node) -> tuple[object, ...]:
    """Projections for which this is equal are the gates of one GEMM."""
    return projection.attr.operand, projection.attr.dtype, projection.width


def fold_biases(roots: Sequence[Node]) -> list[Node]:
    """A projection takes over the biases of the one sum that reads it, as many as every gate of its GEMM has."""
    nodes = draft.all_nodes(roots)
    uses = Counter([*roots, *(read for node in nodes for read in draft.reads(node))])
    inner = {arg for node in nodes if node.op == "add" for arg in node.args if arg.op == "add" and uses[arg] == 1}

    def terms(total: Node) -> list[tuple[Node, int]]:
        """Each term of a sum, as an addition and the position of the term among that addition's arguments."""
        sides = enumerate(total.args)
        return [term for side, arg in sides for term in (terms(arg) if arg in inner else [(total, side)])]

    offered: dict[Node, list[tuple[Node, int]]] = {}
    for total in nodes:
        if total.op == "add" and total not in inner:
            found = [(add.args[side], (add, side)) for add, side in terms(total)]
            takers = [term for term, _ in found if term.op == "projection" and uses[term] == 1]
            if takers:
                offered[takers[0]] = [place for term, place in found if _is_bias(term, takers[0])]

    projections = [node for node in nodes if node.op == "projection"]
    taken = {}
    for projection in projections:
        offers = [offered.get(gate, []) for gate in projections if gemm_of(gate) == gemm_of(projection)]
        # A tensor that serves all gates comes first, since torch can then take it whole.
        gates_served = Counter(_tensor_at(place) for places in offers for place in places)
        ranked = sorted(offered.get(projection, []), key=lambda x: (-gates_served[_tensor_at(x)], _tensor_at(x).serial))
        taken[projection] = ranked[: min(map(len, offers))]
    removed = {place for places in taken.values() for place in places}
    nothing = ir.constant(0.0)

    def rule(old: Node, node: Node) -> Node:
        if old in taken:
            return replace(node, attr=node.attr._replace(biases=tuple(add.args[side].attr for add, side in taken[old])))
        if old.op != "add":
            return node
        kept = [arg for side, arg in enumerate(node.args) if (old, side) not in removed and arg is not nothing]
        return node if len(kept) == 2 else kept[0] if kept else nothing

    return draft.rewrite(roots, rule)


def _tensor_at(place: tuple[Node, int]) -> Value:
    add, side = place
    return add.args[side].attr.value


def _is_bias(term: Node, projection: Node) -> bool:
    """One of a wider dtype would lose precision in the GEMM, unless autocast had it rounded anyway."""
    if term.op != "load" or term.is_bool or term.width != projection.width:
        return False
    value, index = term.attr
    weight = projection.attr.weight.value
    return (
        value.kind == Kind.FIXED
        and not any(index.rows)
        and (value.dtype, value.device) == (weight.dtype, weight.device)
    )
