"""Tells where a value has its batch, and whether its operator keeps the rows of the batch apart."""

from __future__ import annotations

from .... import _compat
from .. import trees
from . import graph
from .graph import Value

# These treat the first axis of their first argument as a batch.
BATCHED = ("convolution", "max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "view_as_real")


def with_batch_in_front(value: Value, B: int) -> Value:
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


def may_mix_rows(value: Value, B: int) -> bool:
    """False only if the operator surely keeps the batch in front, and each row to itself."""
    if value.shape[:1] != (B,):
        return True
    if isinstance(value.op, str):
        return value.op == "permute" and value.args[1][0] != 0
    varying = [operand for operand in value.operands if operand.kind == value.kind]
    if value.name in ("mm", "addmm"):
        return value.args[-1] in varying
    if value.name == "complex":  # which ATen does not count as pointwise
        return any(len(operand.shape) != len(value.shape) for operand in varying)
    if value.name in BATCHED:
        return varying != [value.args[0]]
    if value.name == "native_layer_norm":
        return len(value.args[1]) == len(value.shape)
    given = _compat.dynamo.named_arguments(value.op, value.args, value.kwargs) if hasattr(value.op, "tags") else {}
    if given.get("dim") not in (None, []):
        return any(dim % len(varying[0].shape) == 0 for dim in trees.leaves(given["dim"]))
    return not graph.is_pointwise(value) or any(len(operand.shape) != len(value.shape) for operand in varying)


def reduces_first_axis(value: Value) -> bool:
    """Whether the value's operator runs along the first axis, or along all, where the batch usually is."""
    if not hasattr(value.op, "tags") or graph.is_pointwise(value) or not value.operands:
        return False
    given, rank = _compat.dynamo.named_arguments(value.op, value.args, value.kwargs), len(value.operands[0].shape)
    dims = given.get("dim", given.get("dims", [1] if value.shape else None))
    return dims in (None, []) or any(dim in (0, -rank) for dim in trees.leaves(dims))
