"""Sums, means, variances and norms over the units of a row. The row is given as the blocks into which it falls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from .... import _compat
from ... import ir
from ...ir import Node
from .. import trees
from ..aten.graph import Value
from . import draft
from .pointwise import Term, apply, root_or_zero


class Reduction(NamedTuple):
    statistic: str  # sum, mean, var, std, norm1 or norm2
    operand: Value
    dims: list[int]
    correction: float


def reduction_of(value: Value) -> Reduction | None:
    """None if the value is not one of the reductions that the IR has."""
    call, item = value.args if value.op == "getitem" else (value, 0)
    if call.name not in ("sum", "mean", "var", "std", "var_mean", "std_mean", "linalg_vector_norm", "norm"):
        return None
    given: dict[str, Any] = _compat.dynamo.named_arguments(call.op, call.args, call.kwargs)
    statistic = call.name.split("_")[item]
    if call.name.endswith("norm"):
        order = given.get("ord", given.get("p"))
        if order not in (1, 2):
            return None
        statistic = f"norm{int(order)}"
    rank = len(call.args[0].shape)
    is_whole = not rank or given.get("dim") in (None, [], ())
    dims = range(rank) if is_whole else [dim % rank for dim in trees.leaves(given["dim"])]
    correction = given.get("correction")
    return Reduction(statistic, call.args[0], sorted(dims), 1 if correction is None else correction)


def reduce_row(reduction: Reduction, blocks: Sequence[Node], count: int) -> Term:
    match reduction.statistic:
        case "sum":
            return _row_sum(blocks)
        case "mean":
            return _row_sum(blocks) / count
        case "norm1":
            return _row_sum([ir.pointwise("abs", block) for block in blocks])
        case "norm2":
            return root_or_zero(_row_sum([ir.pointwise("mul", block, block) for block in blocks]))
    freedom = count - reduction.correction
    variance = moments(blocks)[1] * (count / freedom if freedom > 0 else math.inf)
    return variance if reduction.statistic == "var" else root_or_zero(variance)


def _row_sum(blocks: Sequence[Node]) -> Term:
    widths = dict.fromkeys(block.width for block in blocks)
    sums = [Term(Node("row_sum", tuple(block for block in blocks if block.width == width))) for width in widths]
    return reduce(Term.__add__, sums)


def moments(blocks: Sequence[Node]) -> tuple[Term, Term]:
    """The mean and the biased variance. Blocks of one width need one exchange, and those of several widths two."""
    if len({block.width for block in blocks}) == 1:
        both = Node("moments", tuple(blocks))
        return Term(Node("item", (both,), 0)), Term(Node("item", (both,), 1))
    count = sum(block.width for block in blocks)
    mean = _row_sum(blocks) / count
    deviations = [Term(block) - mean for block in blocks]
    return mean, _row_sum([(deviation * deviation).node for deviation in deviations]) / count


def normalise(x: Node, blocks: Sequence[Node], eps: float) -> Term:
    mean, variance = moments(blocks)
    return (Term(x) - mean) * apply("rsqrt", variance + eps)


def recognise_moments(roots: Sequence[Node]) -> list[Node]:
    """Joins a mean and a variance that are written out into one `moments`, which takes one exchange instead of two."""

    def variance(old: Node, node: Node) -> Node:
        blocks = _centred_blocks(_mean_of(node))
        if blocks:
            return moments(blocks)[1].node
        return node

    def sum_of_squares(old: Node, node: Node) -> Node:
        blocks = _centred_blocks(node.args) if node.op == "row_sum" else ()
        return (moments(blocks)[1] * sum(block.width for block in blocks)).node if blocks else node

    roots = draft.rewrite(draft.rewrite(roots, variance), sum_of_squares)
    rows = {node.args for node in draft.all_nodes(roots) if node.op == "moments"}
    return draft.rewrite(roots, lambda old, node: moments(_mean_of(node))[0].node if _mean_of(old) in rows else node)


def _mean_of(node: Node) -> tuple[Node, ...]:
    """The blocks whose mean the node is, or none."""
    if node.op != "div" or node.args[0].op != "row_sum" or node.args[1].op != "constant":
        return ()
    blocks = node.args[0].args
    return blocks if node.args[1].attr == sum(block.width for block in blocks) else ()


def _centred_blocks(squares: Sequence[Node]) -> tuple[Node, ...]:
    """The blocks whose squared distances from their own mean these are, or none."""
    if not all(node.op == "mul" and node.args[0] is node.args[1] and node.args[0].op == "sub" for node in squares):
        return ()
    blocks = tuple(square.args[0].args[0] for square in squares)
    return blocks if all(_mean_of(square.args[0].args[1]) == blocks for square in squares) else ()
