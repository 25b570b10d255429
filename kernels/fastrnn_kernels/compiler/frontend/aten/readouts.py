"""Finds the read-outs: the work on a step's outputs that never feeds the state, and so can be done after the loop."""

from __future__ import annotations

from collections.abc import Callable

from .... import _compat
from .. import trees
from . import graph
from .graph import Graph, Kind, Value


def values_to_store(step: Graph, can_inline: Callable[[Value], bool], ragged: bool) -> list[Value]:
    """The values that the kernels give as sequences, from which torch computes the outputs.

    Pointwise work stays in the kernels, where it costs no pass over the sequence, unless it follows a read-out. If the
    batch is `ragged`, a read-out must not see the rows that have ended. So whatever may mix rows stays too, and the
    lowering refuses it if it does.
    """
    B = step.states[0].shape[0]
    inside = set(graph.ancestors(step.new_states))
    if ragged:
        readouts = [value for value in graph.ancestors(step.outputs, inside) if value.kind == Kind.RECURRENT]
        inside.update(graph.ancestors(value for value in readouts if _may_mix_rows(value, B)))
    after: dict[Value, None] = {}
    for value in graph.ancestors(step.outputs, inside):
        is_cheap = value.op in (*graph.VIEWS, "argument", "cat", "custom") or can_inline(value)
        if value.kind == Kind.RECURRENT and (not is_cheap or any(operand in after for operand in value.operands)):
            after[value] = None

    needed = [*step.outputs, *(operand for value in after for operand in value.operands)]
    stored = [value for value in needed if value.kind == Kind.RECURRENT and value not in after]
    return list(dict.fromkeys(value if ragged else _storable(value, B) for value in stored))


def _storable(value: Value, B: int) -> Value:
    """The value, or the one with the batch in front of which it is only a rearranged or cast copy."""
    found = value
    while value.op in ("reshape", "permute", "expand", "cast") and value.args[0].dtype.is_floating_point:
        value = value.args[0]
        if value.shape[:1] == (B,) and (found.shape[:1] != (B,) or not _is_transposed(value)):
            found = value
    return found


def _is_transposed(value: Value) -> bool:
    """Whether the first axis may be another than the batch, although it has that size."""
    return value.name in ("bmm", "baddbmm") or (value.op == "permute" and value.args[1][0] != 0)


def _may_mix_rows(value: Value, B: int) -> bool:
    """False only if the operator surely keeps the batch in front, and each row to itself."""
    if value.shape[:1] != (B,):
        return True
    if isinstance(value.op, str):
        return value.op == "permute" and value.args[1][0] != 0
    recurrent = [operand for operand in value.operands if operand.kind == Kind.RECURRENT]
    if value.name in ("mm", "addmm"):
        return value.args[-1] in recurrent
    if value.name == "native_layer_norm":
        return len(value.args[1]) == len(value.shape)
    given = _compat.dynamo.named_arguments(value.op, value.args, value.kwargs) if hasattr(value.op, "tags") else {}
    if given.get("dim") not in (None, []):
        return any(dim % len(recurrent[0].shape) == 0 for dim in trees.leaves(given["dim"]))
    return not graph.is_pointwise(value) or any(len(operand.shape) != len(value.shape) for operand in recurrent)
