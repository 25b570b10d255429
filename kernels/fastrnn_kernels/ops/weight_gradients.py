"""The gradients of a cell's matrices and parameters, from what the backward loop has stored."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler.backend import Product
from ..device import param_grads
from ..device.spec import Recurrence
from ..engines.diagonal import DIAGONAL
from ..engines.engine import Gradients
from ..runtime import gemm
from ..runtime.launch import launch
from ..sizes import cdiv


def matrix_gradient(recurrence: Recurrence, product: Product, gradients: Gradients, operand: Tensor) -> Tensor:
    """d_gates.T @ operand. For block-diagonal weights it is one dense GEMM, of which the diagonal blocks are kept."""
    sequence, start, stop = product.gradient
    d_gates, rows = gradients.sequences[sequence], product.G * product.heads * product.N
    if stop - start < d_gates.shape[-1]:
        d_gates = d_gates.flatten(0, 1)[:, start:stop]
    total = operand.new_empty(rows, product.K if product.heads == 1 else product.row_width)
    if recurrence.precision != "fp32":
        gemm.weight_gradient(d_gates, operand, total, recurrence.precision == "tf32")
    else:  # one sum over all T * B rows would have 3 times a loop's error
        d_gates, operand = d_gates.flatten(0, -2), operand.flatten(0, 1)
        size = max(512, len(operand) // 32)
        for index, pieces in enumerate(zip(d_gates.split(size), operand.split(size), strict=True)):
            gemm.weight_gradient(*pieces, total, False, add=index > 0)
    if product.heads == 1:
        return total
    blocks, diagonal = (
        total.new_empty(rows, product.K),
        gemm.diagonal_blocks(total, product.G, product.heads, product.K),
    )
    blocks.view_as(diagonal).copy_(diagonal)
    return blocks


def param_gradients(
    recurrence: Recurrence, sums: Any, params: Sequence[Any], needed: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients that are needed, from their sums over time. The others are None."""
    cell = recurrence.cell
    gradients = [torch.empty_like(param) if need else None for param, need in zip(params, needed, strict=True)]
    for total in cell.totals:
        if cell.row_params[total.param] and (gradient := gradients[total.param]) is not None:
            gradient.narrow(1, total.column, total.width).copy_(sums.narrow(1, total.source, total.width))
    shared = tuple([None if own else gradient for gradient, own in zip(gradients, cell.row_params, strict=True)])
    if any(gradient is not None for gradient in shared):
        S = DIAGONAL.spec(recurrence, 128, 16, 4)  # any engine whose programs are independent would do
        grid = cdiv(cell.width, S.shape.BH), len(cell.totals), 1
        launch(param_grads.sum_over_batch, grid, (((sums,), shared),), (sums.shape[0],), (), S)
    return gradients
