"""Rewrites the operators of a step that read across axes as a few primitives, whose gradients the back end knows.

What is left are views, `cat`, pointwise operators, `custom` values, and these:

| `op`     | `args`                     | Value                                                      |
|----------|----------------------------|------------------------------------------------------------|
| sum_over | value, dims                | The sum, which keeps those dims with size 1                |
| max_over | value, dims                | Likewise the maximum, which has no gradient                |
| arange   |                            | The positions along its one dim that is not of size 1      |
| checked  | indices, size              | The indices, after a check that they are within that size  |
| matmul   | operand, matrix            | operand @ matrix.T, for an argument with many elements     |
| lookup   | indices, table, padding    | Rows of such an argument. Row `padding` gets no gradient   |

An argument has its `role` among its `kwargs`: input, state, param or matrix. It `is_arange` if it counts from 0.

A rule takes the arguments of the operator of its name. It returns a tuple if the operator does, with None for a result
that it lacks. It raises a `Refusal` for a form that it does not cover.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import trees
from ..aten import graph
from ..aten.graph import Backward, Kind, Value
from ..lowering.reductions import Reduction
from ..refusal import Refusal

# A product with a larger matrix leaves that matrix's gradient to a GEMM after the loop.
MAX_SUMMED_MATRIX = 1024

Dims = int | Sequence[int] | None


def apply(name: str, *args: Any, dtype: torch.dtype | None = None) -> Value:
    """A pointwise operator. Its dtype is that of its last tensor, unless it is given."""
    operands = graph.values_in(args)
    shape = torch.broadcast_shapes(*(x.shape for x in operands))
    return graph.derive(name, args, shape, dtype or operands[-1].dtype)


def compare(name: str, *args: Any) -> Value:
    return apply(name, *args, dtype=torch.bool)


def where(condition: Value, chosen: Any, otherwise: Any) -> Value:
    return apply("where", condition, chosen, otherwise)


def _dims(x: Value, dims: Dims) -> tuple[int, ...]:
    listed = [dim % max(1, len(x.shape)) for dim in trees.leaves(dims) if dim is not None]
    return tuple(sorted(listed)) if listed and x.shape else tuple(range(len(x.shape)))


def _over(name: str, x: Value, dims: Dims) -> Value:
    dims = _dims(x, dims)
    return graph.derive(name, (x, dims), [1 if dim in dims else size for dim, size in enumerate(x.shape)])


def total(x: Value, dims: Dims) -> Value:
    return _over("sum_over", x, dims)


def _largest(x: Value, dims: Dims) -> Value:
    return _over("max_over", graph.detach(x), dims)


def arange(like: Value, dim: int) -> Value:
    shape = [size if n == dim % len(like.shape) else 1 for n, size in enumerate(like.shape)]
    return graph.derive("arange", (), shape, torch.int64, like.device)


def insert(x: Value, dim: int) -> Value:
    return graph.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


def with_gradient(result: Value, x: Value, gradient: Callable[[Value], Value]) -> Value:
    """The gradient must be linear in the one that arrives."""
    cotangent = Value("cotangent", (), result.shape, result.dtype, result.device, Kind.RECURRENT)
    custom = graph.derive("custom", (result, (x,), ()), result.shape, kwargs={"is_linear": True})
    custom.backward = Backward(cotangent, (gradient(cotangent),))
    return custom


def _as_number(x: Value) -> Value:
    if x.dtype == torch.bool:
        return graph.cast(x, torch.float32)
    if not x.dtype.is_floating_point:
        raise Refusal("the kernels take no maximum over integers")
    return x


def _is_top_or_nan(x: Value, top: Value) -> Value:
    return compare("logical_or", compare("eq", x, top), compare("ne", x, x))


def _amax(x: Value, dims: Dims = None, keepdim: bool = False, *, nans_tie: bool = False) -> Value:
    """Ties share the gradient."""
    number = _as_number(x)
    top = _largest(number, dims)
    is_top = graph.cast(_is_top_or_nan(number, top) if nans_tie else compare("eq", number, top), number.dtype)
    shared = with_gradient(top, number, lambda g: apply("mul", apply("div", g, total(is_top, dims)), is_top))
    return graph.cast(shared, x.dtype)


def argmax(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """The first of the largest, or the first NaN."""
    x, dim = (graph.reshape(x, (x.numel,)), 0) if dim is None or not x.shape else (x, dim)
    x = graph.detach(_as_number(x))
    is_top = _is_top_or_nan(x, _largest(x, dim))
    earliness = apply("neg", graph.cast(arange(x, dim), torch.float32))
    return graph.cast(apply("neg", _largest(where(is_top, earliness, -math.inf), dim)), torch.int64)


def _max(x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    """Along a dim, the element whose index is returned gets all of the gradient."""
    if dim is None or not x.shape:
        return _amax(x, nans_tie=True) if dim is None else (x, argmax(x))
    number, index = _as_number(x), argmax(x, dim)
    top = with_gradient(_largest(number, dim), number, lambda g: where(compare("eq", arange(x, dim), index), g, 0))
    return graph.cast(top, x.dtype), index


def _smallest(rule: Callable[..., Any]) -> Callable[..., Any]:
    """The rule for a minimum, from that for a maximum."""

    def negated(x: Value) -> Value:
        if x.dtype == torch.int64:  # the indices
            return x
        return apply("logical_not" if x.dtype == torch.bool else "neg", x)

    def smallest(x: Value, *args: Any, **options: Any) -> Any:
        _as_number(x)
        return trees.map_leaves(negated, rule(negated(x), *args, **options))

    return smallest


def _any(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    if dim in ([], ()):
        raise Refusal("any or all is given an empty list of dims")
    return _amax(graph.cast(x, torch.bool), dim)


def _logsumexp(x: Value, dim: Dims, keepdim: bool = False) -> Value:
    top = _largest(_as_number(x), dim)
    shift = where(compare("isinf", top), 0, top)
    return apply("add", apply("log", total(apply("exp", apply("sub", x, shift)), dim)), shift)


def _softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    weights = apply("exp", apply("sub", x, _largest(x, dim)))
    return apply("div", weights, total(weights, dim))


def _log_softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    shifted = apply("sub", x, _largest(x, dim))
    return apply("sub", shifted, apply("log", total(apply("exp", shifted), dim)))


def _mean(x: Value, dims: Sequence[int], correction: float = 0) -> Value:
    freedom = math.prod(x.shape[dim] for dim in dims) - correction
    return apply("div", total(x, dims), freedom) if freedom > 0 else apply("mul", total(x, dims), math.inf)


def _root_or_zero(x: Value) -> Value:
    is_zero = compare("eq", x, 0)
    return where(is_zero, 0, apply("sqrt", where(is_zero, 1, x)))


def statistic(reduction: Reduction, dtype: torch.dtype) -> Value:
    name, x, dims, correction = reduction
    x = graph.cast(x, dtype)
    if dtype == torch.bool:  # which only a sum can have
        return _amax(x, dims)
    if name in ("sum", "mean"):
        return total(x, dims) if name == "sum" else _mean(x, dims)
    if name in ("norm1", "norm2"):
        return total(apply("abs", x), dims) if name == "norm1" else _root_or_zero(total(apply("mul", x, x), dims))
    centred = apply("sub", x, _mean(x, dims))
    variance = _mean(apply("mul", centred, centred), dims, correction)
    return variance if name == "var" else _root_or_zero(variance)


def _layer_norm(x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float) -> Any:
    dims = range(len(x.shape) - len(shape), len(x.shape))
    centred = apply("sub", x, _mean(x, list(dims)))
    y = apply("mul", centred, apply("rsqrt", apply("add", _mean(apply("mul", centred, centred), list(dims)), eps)))
    y = y if weight is None else apply("mul", weight, y)
    return y if bias is None else apply("add", bias, y), None, None


def _mm(left: Value, right: Value) -> Value:
    if not left.dtype.is_floating_point:
        raise Refusal("the kernels multiply no matrices of integers")
    matrix = right.args[0] if right.op == "permute" else None
    if matrix and matrix.kwargs.get("role") == "matrix" and matrix.numel > MAX_SUMMED_MATRIX and min(matrix.shape) > 1:
        return graph.derive("matmul", (left, matrix), (left.shape[0], right.shape[1]))
    rank = len(left.shape)
    terms = apply("mul", insert(left, rank), insert(right, rank - 2))
    return graph.reshape(total(terms, rank - 1), (*left.shape[:-1], right.shape[-1]))


def _addmm(addend: Value, left: Value, right: Value, beta: float = 1, alpha: float = 1) -> Value:
    product = apply("mul", _mm(left, right), alpha)
    return apply("add", apply("mul", addend, beta), product) if beta else product


def _checked(indices: Value, size: int) -> Value:
    return graph.derive("checked", (graph.cast(indices, torch.int64), size), indices.shape)


def _pick(x: Value, dim: int, indices: Value) -> Value:
    """The element of x along the dim that each index names. The indices have size 1 there, and broadcast against x."""
    numbers = graph.cast(x, torch.int64) if not x.dtype.is_floating_point else x
    is_named = compare("eq", arange(x, dim), _checked(indices, x.shape[dim]))
    return graph.cast(total(where(is_named, numbers, 0), dim), x.dtype)


def _gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if not x.shape or len(index.shape) != len(x.shape):
        raise Refusal("gather is given a tensor without axes")
    dim %= len(x.shape)
    for other, size in enumerate(index.shape):
        x = x if other == dim else narrow(x, other, 0, size)
    return _pick(insert(x, dim), dim + 1, insert(index, dim + 1))


def _index_select(x: Value, dim: int, indices: Value, padding: int = -1) -> Value:
    """The indices may have any shape, which takes the place of the dim."""
    dim %= max(1, len(x.shape))
    is_table = x.kwargs.get("role") == "param" and len(x.shape) == 2 and x.dtype.is_floating_point
    if is_table and dim == 0 and (x.numel > MAX_SUMMED_MATRIX or padding >= 0):
        rows = graph.reshape(_checked(indices, x.shape[0]), (indices.numel,))
        return graph.derive("lookup", (rows, x, padding), (indices.numel, x.shape[1]), x.dtype)
    if padding >= 0 or not x.shape:
        raise Refusal("the kernels cannot look up rows in this table")
    rank, after = len(indices.shape), len(x.shape) - dim
    spread = graph.reshape(x, (*x.shape[:dim], *[1] * rank, *x.shape[dim:]))
    return _pick(spread, dim + rank, graph.reshape(indices, (*indices.shape, *[1] * after)))


def _index(x: Value, indices: Sequence[Value | None]) -> Value:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    (dim, index), first = given[-1], indices[0]
    is_by_row = dim == 1 and first and first.kwargs.get("is_arange") and first.shape == index.shape == x.shape[:1]
    if (len(given) > 1 and not is_by_row) or index.dtype not in (torch.int32, torch.int64):
        raise Refusal("the kernels index with only one tensor of integers, or as in x[arange(B), i] (Use gather)")
    index = graph.cast(index, torch.int64)
    index = where(compare("lt", index, 0), apply("add", index, x.shape[dim]), index)
    if is_by_row:
        return _pick(x, 1, graph.reshape(index, (x.shape[0], *[1] * (len(x.shape) - 1))))
    return _index_select(x, dim, index)


def _scatter(x: Value, dim: int, index: Value, source: Any, **options: Any) -> Value:
    """As `one_hot` does it, with one index along the dim."""
    wanted = tuple(1 if n == dim % len(x.shape) else size for n, size in enumerate(x.shape))
    if options or not x.shape or index.shape != wanted or getattr(source, "shape", wanted) != wanted:
        raise Refusal("the kernels scatter only one element along the dim")
    return where(compare("eq", arange(x, dim), _checked(index, x.shape[dim])), source, x)


def narrow(x: Value, dim: int, start: int, length: int, step: int = 1) -> Value:
    """It looks through other slices and through `cat`, which is how a write into a slice is recorded."""
    if x.op == "narrow" and x.args[1] == dim:
        return narrow(x.args[0], dim, x.args[2] + x.args[3] * start, length, x.args[3] * step)
    if x.op != "cat" or x.args[1] != dim or step != 1:
        return graph.narrow(x, dim, start, length, step)
    parts, first = [], 0
    for part in x.args[0]:
        low, high = max(start - first, 0), min(start + length - first, part.shape[dim])
        parts += [graph.cast(narrow(part, dim, low, high - low), x.dtype)] if low < high else []
        first += part.shape[dim]
    return graph.cat(parts, dim)


def _flip(x: Value, dims: Sequence[int]) -> Value:
    for dim in _dims(x, dims) if dims else ():
        x = graph.narrow(x, dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


def _roll(x: Value, shifts: Any, dims: Any = ()) -> Value:
    if dims in ([], ()):
        return _roll(graph.reshape(x, (x.numel,)), shifts, 0)
    for shift, given in zip(trees.leaves(shifts), trees.leaves(dims), strict=True):
        dim, size = given % len(x.shape), x.shape[given]
        if moved := shift % size:
            x = graph.cat([narrow(x, dim, size - moved, moved), narrow(x, dim, 0, size - moved)], dim)
    return x


def _pad(x: Value, pad: Sequence[int], value: float = 0) -> Value:
    for dim, before, after in zip(reversed(range(len(x.shape))), pad[::2], pad[1::2], strict=False):
        x = narrow(x, dim, max(0, -before), x.shape[dim] + min(0, before) + min(0, after))
        shapes = [(*x.shape[:dim], max(0, size), *x.shape[dim + 1 :]) for size in (before, after)]
        first, last = (graph.derive("full", (value,), shape, x.dtype, x.device) for shape in shapes)
        x = graph.cat([first, x, last], dim)
    return x


def _cumsum(x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    x = graph.cast(x, dtype or (x.dtype if x.dtype.is_floating_point else torch.int64))
    if not x.shape:
        return x
    dim %= len(x.shape)
    ends, terms = arange(insert(x, dim + 1), dim), insert(x, dim)
    return total(where(compare("le", arange(terms, dim + 1), ends), terms, 0), dim + 1)


def _diagonal(x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    first, second = dim1 % len(x.shape), dim2 % len(x.shape)
    if offset or x.shape[first] != x.shape[second]:
        raise Refusal("the kernels take only the main diagonal of a square matrix")
    x = graph.permute(x, [*(dim for dim in range(len(x.shape)) if dim not in (first, second)), first, second])
    return _pick(x, len(x.shape) - 1, arange(x, -2))


def _diag_embed(x: Value, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Value:
    rank = len(x.shape)
    if offset or {dim1 % (rank + 1), dim2 % (rank + 1)} != {rank - 1, rank}:
        raise Refusal("the kernels embed only a main diagonal in the last two dims")
    rows, columns = insert(x, rank), insert(x, rank - 1)
    return where(compare("eq", arange(rows, -2), arange(columns, -1)), rows, 0)


def _triangle(keeps: str) -> Callable[..., Value]:
    def triangle(x: Value, diagonal: int = 0) -> Value:
        return where(compare(keeps, arange(x, -1), apply("add", arange(x, -2), diagonal)), x, 0)

    return triangle


def _addr(addend: Value, left: Value, right: Value, **factors: float) -> Value:
    return _addmm(addend, insert(left, 1), insert(right, 0), **factors)


def _cross(a: Value, b: Value, dim: int = -1) -> Value:
    return _roll(apply("sub", apply("mul", a, _roll(b, -1, dim)), apply("mul", _roll(a, -1, dim), b)), -1, dim)


RULES: dict[str, Callable[..., Any]] = {
    "amax": _amax,
    "argmax": argmax,
    "max": _max,
    "any": _any,
    "amin": _smallest(_amax),
    "argmin": _smallest(argmax),
    "min": _smallest(_max),
    "all": lambda x, *args, **options: _smallest(_any)(graph.cast(x, torch.bool), *args, **options),
    "logsumexp": _logsumexp,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "native_layer_norm": _layer_norm,
    "mm": _mm,
    "bmm": _mm,
    "addmm": _addmm,
    "baddbmm": _addmm,
    "dot": lambda a, b: total(apply("mul", a, b), 0),
    "addr": _addr,
    "linalg_cross": _cross,
    "trace": lambda x: total(_diagonal(x), 0),
    "gather": _gather,
    "index_select": _index_select,
    "index": _index,
    "embedding": lambda table, indices, padding_idx=-1, *options: _index_select(table, 0, indices, padding_idx),
    "scatter": _scatter,
    "flip": _flip,
    "roll": _roll,
    "constant_pad_nd": _pad,
    "cumsum": _cumsum,
    "diagonal": _diagonal,
    "diag_embed": _diag_embed,
    "tril": _triangle("le"),
    "triu": _triangle("ge"),
}
