"""Rules like those of primitives.py for small linear systems, as in a Kalman filter. Each column's work is unrolled."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..aten import graph
from ..aten.graph import Value
from ..aten.replay import isolated_autograd
from ..refusal import Refusal
from . import primitives
from .primitives import apply, arange, compare, total, where

MAX_ORDER = 8  # A Kalman filter's kernels then take half a minute to compile.


def _order(A: Value) -> int:
    if A.shape[-1] > MAX_ORDER:
        raise Refusal(f"the kernels factorise no matrix of more than {MAX_ORDER} rows")
    return A.shape[-1]


def _transposed(A: Value) -> Value:
    rank = len(A.shape)
    return graph.permute(A, [*range(rank - 2), rank - 1, rank - 2])


def _only(is_chosen: Value, x: Value, dim: int) -> Value:
    return total(where(is_chosen, x, 0), dim)


def _with_failure(info: Value | int, has_failed: Value, column: int) -> Value:
    """As LAPACK's `info`, it counts from 1 to the first column that fails."""
    number = apply("mul", graph.cast(has_failed, torch.int64), column + 1)
    return where(compare("eq", info, 0), number, info) if isinstance(info, Value) else number


def _eliminate(A: Value, B: Value, pivots: bool) -> tuple[Value, Any]:
    """Gauss-Jordan elimination. A row stays where it is, and `places` says which unknown it has been solved for."""
    rows, columns = arange(A, -2), arange(A, -1)
    places: Any = graph.derive("full", (-1,), rows.shape, torch.int64, A.device)
    info: Any = 0
    for k in range(_order(A)):
        column = _only(compare("eq", columns, k), A, -1)
        is_pivot = compare("eq", rows, k)
        if pivots:
            sizes = where(compare("lt", places, 0), apply("abs", column), -1)
            is_pivot = compare("eq", rows, primitives.argmax(sizes, -2))
        pivot, places = _only(is_pivot, column, -2), where(is_pivot, k, places)
        info = _with_failure(info, compare("eq", pivot, 0), k)
        pivot_rows = [apply("div", _only(is_pivot, M, -2), pivot) for M in (A, B)]
        A, B = (
            where(is_pivot, row, apply("sub", M, apply("mul", column, row)))
            for M, row in zip((A, B), pivot_rows, strict=True)
        )
    if pivots:
        rank = len(B.shape)
        spread, unknowns = primitives.insert(B, rank - 1), primitives.insert(_transposed(rows), len(A.shape))
        is_own = compare("eq", primitives.insert(places, len(A.shape)), unknowns)
        B = graph.reshape(_only(is_own, spread, -3), B.shape)
    return B, info


def _from_either_side(A: Value, B: Value, left: bool, pivots: bool) -> tuple[Value, Value]:
    if left:
        return _eliminate(A, B, pivots)
    X, info = _eliminate(_transposed(A), _transposed(B), pivots)
    return _transposed(X), info


def _solve(A: Value, B: Value, left: bool = True) -> Any:
    is_vector = len(B.shape) == 1 or B.shape == A.shape[:-1]
    X, info = _from_either_side(A, primitives.insert(B, len(B.shape)) if is_vector else B, left, pivots=True)
    return X, None, None, info


def _identity(A: Value) -> Value:
    return graph.cast(compare("eq", arange(A, -2), arange(A, -1)), A.dtype)


def _solve_triangular(A: Value, B: Value, upper: bool, left: bool = True, unitriangular: bool = False) -> Value:
    A = primitives.RULES["triu" if upper else "tril"](A, (1 if upper else -1) * unitriangular)
    return _from_either_side(apply("add", _identity(A), A) if unitriangular else A, B, left, pivots=False)[0]


def _cholesky(A: Value, upper: bool = False) -> Any:
    """It reads one triangle, and its gradient is symmetric."""
    A = _transposed(A) if upper else A
    A = primitives.with_gradient(A, A, lambda g: apply("mul", apply("add", g, _transposed(g)), 0.5))
    rows, columns = arange(A, -2), arange(A, -1)
    L: Any = 0
    info: Any = 0
    for k in range(_order(A)):
        column = where(compare("ge", rows, k), _only(compare("eq", columns, k), A, -1), 0)
        pivot = _only(compare("eq", rows, k), column, -2)
        info = _with_failure(info, compare("logical_not", compare("gt", pivot, 0)), k)
        column = apply("div", column, apply("sqrt", pivot))
        L = apply("where", compare("eq", columns, k), column, L, dtype=A.dtype)
        A = apply("sub", A, apply("mul", column, _transposed(column)))
    return _transposed(L) if upper else L, info


def _cholesky_solve(B: Value, factor: Value, upper: bool = False) -> Value:
    """It reads one triangle of the factor."""
    whole, bmm = _transposed(factor) if upper else factor, primitives.RULES["bmm"]
    L = primitives.RULES["tril"](whole)
    A = bmm(L, _transposed(L))
    if _differentiates_whole_factor():
        A = primitives.with_gradient(A, whole, lambda g: bmm(apply("add", g, _transposed(g)), whole))
    return _eliminate(A, B, pivots=False)[0]


@functools.cache
def _differentiates_whole_factor() -> bool:
    """In older versions of torch, the gradient of `cholesky_solve` reads and reaches the other triangle too."""
    with isolated_autograd(True):
        factor = torch.eye(2, dtype=torch.float32, device="cpu", requires_grad=True)
        solution = torch.cholesky_solve(torch.ones_like(factor), factor)
        return bool(torch.autograd.grad(solution.sum(), factor)[0][0, 1])


def _unchecked(rule: Callable[..., Any]) -> Callable[..., Any]:
    def unchecked(*args: Any, check_errors: bool = False, **options: Any) -> Any:
        if check_errors:
            raise Refusal("the kernels cannot raise within a step (Leave check_errors out)")
        return rule(*args, **options)

    return unchecked


RULES: dict[str, Callable[..., Any]] = {
    "_linalg_solve_ex": _unchecked(_solve),
    "linalg_inv_ex": _unchecked(lambda A: _eliminate(A, _identity(A), pivots=True)),
    "linalg_cholesky_ex": _unchecked(_cholesky),
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_solve": _cholesky_solve,
}
