"""The gradients of a cell's matrices and parameters, from what the backward loop has stored."""

from collections.abc import Collection, Sequence
from typing import Any, TypeGuard

from torch import Tensor

from ..compiler.backend import Product
from ..compiler.liveness import Window, live_steps
from ..compiler.program import Chain, Name, Projection, Recurrence
from ..device import param_grads
from ..engines.diagonal import DIAGONAL
from ..runtime import gemm
from ..runtime.launch import launch
from ..runtime.prepared import PassBuilder, Ref
from ..sizes import cdiv
from ..spec import Problem
from .frame import Frame
from .projections import linear_of


def matrix_gradient(
    frame: Frame, stage: Recurrence, product: Product, d_gates: Ref, operand: Ref, rows: Ref, partner: Projection | None
) -> Ref:
    """d_gates.T @ operand. For block-diagonal weights it is one dense GEMM, of which the diagonal blocks are kept.

    The partner's weight gets its gradient too, if one GEMM can make both.
    """
    (sequence, start, stop), dtype = product.gradient, stage.cell.signature.dtype
    builder, stride = frame.builder, stage.cell.buffers[sequence].row_width
    if start:
        d_gates = builder.call(Tensor.narrow, d_gates, 2, start, stop - start)
    N, K = product.G * product.heads * product.N, product.K if product.heads == 1 else product.row_width
    total = builder.empty((N, K), dtype)
    linear = frame.linear(N, K, stage.sequences[product.sequence], stop - start, stride, dtype)
    if partner and _is_narrow(linear) and _is_narrow(other := linear_of(frame, partner)):
        pair = [(other, frame.values[partner.x])]
        (frame.gradients[partner.weight],) = linear.weight_gradient(builder, d_gates, operand, total, rows, False, pair)
    else:  # in strict fp32, one sum over all the rows would have 3 times a loop's error
        linear.weight_gradient(builder, d_gates, operand, total, rows, in_pieces=frame.precision(dtype) == "fp32")
    return total if product.heads == 1 else builder.call(_without_zeros, total, product)


def _is_narrow(linear: object) -> TypeGuard[gemm.Linear]:
    return isinstance(linear, gemm.Linear) and linear.own.is_narrow


def partner_of(chain: Chain, stage: Recurrence, product: Product, used: Collection[Name]) -> Projection | None:
    """A plain projection whose result has the gradient of the product's gates at every step, and no other."""
    (sequence, start, _), places = product.gradient, stage.cell.input_gradients
    if start or stage.idles or sequence not in places:
        return None
    index = places.index(sequence)
    found = chain.projections.get(stage.inputs[index])
    if found is None or found.gain is not None or found.idles:
        return None
    read = [*chain.results, *(name for each in chain.stages for name in each.operands)]
    windows = {live_steps(stage, used, "matmul", product.index), live_steps(stage, used, "input", index)}
    is_alike = (found.N, found.dtype) == (product.G * product.heads * product.N, stage.cell.signature.dtype)
    is_alone = read.count(found.result) == read.count(found.weight) == 1
    return found if is_alike and is_alone and windows == {Window()} else None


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
        rows, columns, warps = (128, 16, 4) if B <= 512 else (2048, 8, 16)
        S = DIAGONAL.spec(problem, rows, columns, warps)  # any engine whose programs are independent would do
        grid = cdiv(cell.width, S.shape.BH), len(cell.totals), 1
        launch(builder, param_grads.sum_over_batch, grid, (((sums,), shared),), (B,), (), S)
