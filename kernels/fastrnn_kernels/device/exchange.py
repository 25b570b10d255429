"""A step's products, as a generated cell calls them. Each call masks its tiles, and passes them to the engine.

P describes one product, as S does the launch. Units past a value's width may hold anything, since a cell can make NaN
of zeros. So they are zeroed here, as are the rows that do not take the step.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .._compat.triton import jit, tl
from .matmul import round_to_tf32
from .tile import first_row_at, masked


class StepContext(NamedTuple):
    """What the exchanges of one step need. A generated cell passes it on as `at`."""

    weights: Any  # for each product, what the engine's `load_weights` returned
    sequences: Any
    workspace: Any
    sync_step: Any  # counts the steps that the program has made in this launch
    operand_step: Any  # the time index at which this step's operands are published
    active: Any  # [BB, 1]: the rows that take this step
    flows: Any  # [BB, 1]: backward, the rows whose gradient goes on to the step before


@jit
def operand_at(sequences, operand_step, tile, P: tl.constexpr):
    """The pointers to this tile of a product's operand, and their mask. It includes the padding of the head."""
    offsets = tile.rows * P.product.row_width + tile.units
    return _head_at(sequences, operand_step, tile, P) + offsets, tile.row_mask & (tile.units < P.product.K_aligned)


@jit
def publish(operand, is_awaited, tile, at, P: tl.constexpr):
    """Stores a tile of the operand for the other programs. Returns what the matmul takes."""
    operand = round_to_tf32(tl.where(at.active & _units_below(P.product.K, tile, P), operand, 0.0), P)
    if P.config.reads_operands:
        pending = operand
    else:
        pending = P.engine.share(at.weights[P.product.index], operand, at.workspace, at.sync_step, is_awaited, P)
    if at.sequences[P.product.sequence] is not None:
        pointers, mask = operand_at(at.sequences, at.operand_step, tile, P)
        mask = tl.where(is_awaited, mask, False)
        if P.config.reads_operands:
            P.engine.publish(pointers, operand, mask, at.workspace, at.sync_step, is_awaited, P)
        else:
            tl.store(pointers, operand, mask)
    return pending


@jit
def matmul(operand, tile, at, P: tl.constexpr):
    """Returns a tile for each gate."""
    published = _head_at(at.sequences, at.operand_step, tile, P) if P.config.reads_operands else 0
    return P.engine.matmul(at.weights[P.product.index], operand, published, at.workspace, at.sync_step, tile, P)


@jit
def start_matmul_bwd(d_gates, tile, at, P: tl.constexpr):
    """If the operand is a state, an engine may add the result to that state's gradient after the loop has masked it."""
    rows = at.active & at.flows if P.product.state >= 0 else at.active
    d_gates = masked(rows & _units_below(P.product.N, tile, P), d_gates)
    return P.engine.start_matmul_bwd(at.weights[P.product.index], d_gates, at.workspace, at.sync_step, tile, P)


@jit
def finish_matmul_bwd(pending, tile, at, P: tl.constexpr):
    """Returns this tile of the operand's gradient."""
    return P.engine.finish_matmul_bwd(pending, at.workspace, at.sync_step, tile, P)


@jit
def _units_below(WIDTH: tl.constexpr, tile, P: tl.constexpr):
    """The compiler does not know how many programs there are, and so could not tell if all units are."""
    if P.shape.tiles * P.shape.BH <= WIDTH:
        return 0 * tile.units == 0
    else:
        return tile.units < WIDTH


@jit
def _head_at(sequences, operand_step, tile, P: tl.constexpr):
    return (
        first_row_at(sequences[P.product.sequence], operand_step, tile, P.product.row_width)
        + tile.head * P.product.K_aligned
    )
