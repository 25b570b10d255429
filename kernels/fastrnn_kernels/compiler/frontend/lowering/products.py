"""Reads the operand, the weight and the heads of a matrix product off the elements of it that are asked for."""

from __future__ import annotations

from typing import NamedTuple

from ..aten.graph import VIEWS, Kind, Value
from ..refusal import Refusal
from .indexing import Index, Offsets, Selection, Split, restride, through_view

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


class Factors(NamedTuple):
    operand: Selection  # the units of all heads, head after head
    weight: Selection  # a row for each unit of the result, and a column for each unit of one head
    heads: int
    head_of: Offsets  # a label for each unit of the result


def factors(value: Value, index: Index) -> Factors:
    left, right = value.args[-2:]
    M, K, N = left.shape[-2], left.shape[-1], right.shape[-1]
    # Each factor, its strides along the axes of the result, and its stride along the sum.
    sides = [(left, (M * K, K, 0), 1), (right, (K * N, 0, 1), N)]
    (weight, weight_strides, weight_step), (operand, operand_strides, operand_step) = (
        sides[::-1] if right.kind == Kind.FIXED else sides
    )
    if weight.kind != Kind.FIXED:
        raise Refusal(f"neither matrix of {value.name} is the same at every step")
    rank = len(value.shape)
    in_operand = restride(index, value.shape, operand_strides[-rank:])
    in_weight = restride(index, value.shape, weight_strides[-rank:])
    last_row = tuple(in_weight.units[-1] + k * weight_step for k in range(K))
    if _differs_by_row(weight, Index(in_weight.rows, in_weight.units + last_row)):
        raise Refusal(f"{value.name} mixes the rows of the batch, or has a matrix for each of them")
    starts = tuple(dict.fromkeys(in_operand.units))
    head_size = len(index.units) // len(starts)
    if in_operand.units != tuple(start for start in starts for _ in range(head_size)):
        raise Split(in_operand.units)
    operand_index = Index(in_operand.rows, tuple(start + k * operand_step for start in starts for k in range(K)))
    weight_index = Index(in_weight.units, tuple(range(0, K * weight_step, weight_step)))
    return Factors(Selection(operand, operand_index), Selection(weight, weight_index), len(starts), in_operand.units)


def _differs_by_row(value: Value, index: Index) -> bool:
    """A matmul that broadcasts its weight expands it to a matrix for each row of the batch, all of them the same."""
    while any(index.rows) and value.op in (*VIEWS, "cast"):
        value, index = through_view(value, index)
    return any(index.rows)
