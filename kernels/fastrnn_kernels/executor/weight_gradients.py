"""The gradients of a cell's matrices and parameters, from what the backward loop has stored."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..compiler.backend import Product
from ..device import param_grads
from ..engines.diagonal import DIAGONAL
from ..runtime import gemm
from ..runtime.launch import launch
from ..runtime.prepared import PassBuilder, Ref
from ..sizes import cdiv
from ..spec import Problem


def matrix_gradient(
    builder: PassBuilder, problem: Problem, product: Product, d_gates: Ref, operand: Ref, rows: Ref
) -> Ref:
    """d_gates.T @ operand. For block-diagonal weights it is one dense GEMM, of which the diagonal blocks are kept."""
    (sequence, start, stop), dtype, precision = product.gradient, problem.cell.signature.dtype, problem.precision
    stride = problem.cell.buffers[sequence].row_width
    if start:
        d_gates = builder.call(Tensor.narrow, d_gates, 2, start, stop - start)
    N, K = product.G * product.heads * product.N, product.K if product.heads == 1 else product.row_width
    total = builder.empty((N, K), dtype)
    linear = gemm.Linear(builder, N, K, stop - start, dtype, precision, results_stride=stride)
    # In strict fp32, one sum over all the rows would have 3 times a loop's error.
    linear.weight_gradient(builder, d_gates, operand, total, rows, in_pieces=precision == "fp32")
    return total if product.heads == 1 else builder.call(_without_zeros, total, product)


def _without_zeros(dense: Tensor, product: Product) -> Tensor:
    blocks = dense.new_empty(len(dense), product.K)
    diagonal = gemm.diagonal_blocks(dense, product.G, product.heads, product.K)
    blocks.view_as(diagonal).copy_(diagonal)
    return blocks


def param_gradients(builder: PassBuilder, problem: Problem, sums: Any, gradients: Sequence[Ref | None], B: int) -> None:
    """Fills the gradients that are not None, from their sums over time."""
    cell = problem.cell
    for total in cell.totals:
        if cell.row_params[total.param] and (gradient := gradients[total.param]) is not None:
            block = builder.call(Tensor.narrow, gradient, 1, total.column, total.width)
            builder.call(Tensor.copy_, block, builder.call(Tensor.narrow, sums, 1, total.source, total.width))
    shared = [None if own else gradient for gradient, own in zip(gradients, cell.row_params, strict=True)]
    if any(gradient is not None for gradient in shared):
        rows, warps = (128, 4) if B <= 512 else (1024, 16)
        S = DIAGONAL.spec(problem, rows, 16, warps)  # any engine whose programs are independent would do
        grid = cdiv(cell.width, S.shape.BH), len(cell.totals), 1
        launch(builder, param_grads.sum_over_batch, grid, (((sums,), shared),), (B,), (), S)
