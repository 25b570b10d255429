"""Finds the linear maps of a sequence, which become projections however they are written.

The gradient of such a map's weight is one long sum over all steps, where the loop has T short ones. Only our own GEMMs
keep that sum clear of the fault that runtime/split_k.py describes.
"""

import torch

from . import graph
from .graph import Kind, Value

aten = torch.ops.aten


def linear(x: Value, pieces: tuple[Value, ...], dtype: torch.dtype, bias: Value | None = None) -> Value:
    """x @ weight.T + bias for a matrix x. The weight is the pieces, one below the other, cast to the dtype.

    It becomes a projection, whose GEMM reads T * B rows of x without looking at its shape.
    """
    if x.kind == Kind.FIXED or any(piece.kind != Kind.FIXED for piece in pieces):
        kinds = [value.kind.name for value in (x, *pieces)]
        raise ValueError(f"a projection multiplies a sequence by fixed weights, but its factors are {kinds}")
    return graph.derive("linear", (x, pieces, bias), (x.shape[0], sum(piece.shape[0] for piece in pieces)), dtype)


def as_linear(value: Value) -> Value | None:
    """The same value, computed through a `linear` one, if it multiplies a sequence by one fixed matrix."""
    if value.name not in ("mm", "addmm", "addmv", "bmm", "baddbmm", "addbmm") or value.kind == Kind.FIXED:
        return None
    *addend, left, right = value.args
    is_one_matrix = len(left.shape) == 2 or left.shape[0] == 1
    is_numeric = graph.has_gradient(value.dtype) and left.numel and right.numel
    if not (is_one_matrix and is_numeric) or (left.kind == Kind.FIXED) == (right.kind == Kind.FIXED):
        return None
    left = _as_matrix(left, left.shape[-2])
    right = transposed(_as_matrix(right, left.shape[1]))
    alpha, beta = value.kwargs.get("alpha", 1), value.kwargs.get("beta", 1) if addend else 0
    if left.kind == Kind.FIXED:
        product = transposed(linear(right, (left,), value.dtype))
    elif alpha == beta == 1 and addend[0].kind == Kind.FIXED and addend[0].shape == value.shape[1:] == right.shape[:1]:
        return linear(left, (right,), value.dtype, addend[0])
    else:
        product = linear(left, (right,), value.dtype)
    result = graph.reshape(product, value.shape)
    if alpha != 1:
        result = graph.derive(aten.mul.Scalar, (result, alpha), value.shape)
    return graph.derive(aten.add.Tensor, (result, addend[0]), value.shape, kwargs={"alpha": beta}) if beta else result


def _as_matrix(factor: Value, rows: int) -> Value:
    """`graph.reshape` would look through a view, to a value that the kernels may not have stored."""
    return factor if len(factor.shape) == 2 else graph.derive("reshape", (factor,), (rows, factor.numel // rows))


def transposed(matrix: Value) -> Value:
    return matrix.args[0] if matrix.op == "permute" and matrix.kind == Kind.FIXED else graph.permute(matrix, (1, 0))
