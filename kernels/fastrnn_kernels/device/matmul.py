"""The parts of the recurrent matmul that the engines share.

A program's weights are the rows of `weight_hh` for its own units, interleaved: row n is gate n % gates_padded of unit
n // gates_padded. They are always the left operand, because wgmma needs 64 rows and a tile has fewer batch rows.

Forward, a program multiplies its weights by the whole h of its group. Backward, it multiplies their transpose by its
own gate gradients, which gives a partial sum of dh for every unit. The programs then reduce-scatter these: each sends
every other the partial sums for its units, and adds up those it receives in a fixed order, which is deterministic.
"""

from __future__ import annotations

from .._compat import INTERPRETED, jit, tl
from .sync import wait

_INTERPRETED = tl and tl.constexpr(INTERPRETED)


@jit
def round_to_tf32(x, S: tl.constexpr):
    """The tensor cores truncate fp32 to TF32, which biases every product towards zero. This rounds to nearest first."""
    if S.config.rounds_to_tf32:
        x = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)
    return x


@jit
def dot(a, b, total, S: tl.constexpr):
    if _INTERPRETED:  # the interpreter's bf16 matmul is wrong
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total)
    elif S.config.avoids_tensor_memory:  # Triton uses it only for a left operand of 64 rows or more
        product = tl.trans(tl.dot(tl.trans(b), tl.trans(a), input_precision="tf32x3"))
        return product if total is None else total + product
    else:
        return tl.dot(a, b, total, input_precision="tf32x3" if S.shape.precision == "fp32" else "tf32")


@jit
def gather_weights(weight_hh, n, k, S: tl.constexpr):
    """Loads columns k of this program's rows n."""
    gate, unit = n % S.shape.gates_padded, tl.program_id(0) * S.shape.BH + n // S.shape.gates_padded
    mask = (gate < S.shape.G) & (unit < S.shape.H) & (k < S.shape.H)
    return round_to_tf32(tl.load(weight_hh + (gate * S.shape.H + unit) * S.shape.H + k, mask, 0.0), S)


@jit
def load_weight_slice(weight_hh, start, WIDTH: tl.constexpr, S: tl.constexpr):
    """Loads WIDTH columns of all of this program's rows."""
    rows, columns = tl.arange(0, S.shape.weight_rows)[:, None], start + tl.arange(0, WIDTH)[None, :]
    return gather_weights(weight_hh, rows, columns, S)


@jit
def packed_slice_at(workspace, start, ROWS: tl.constexpr, COLUMNS: tl.constexpr, S: tl.constexpr):
    """Pointers to the slice that begins at column `start`, in this program's packed copy of its weights.

    Programs that own the same units write the same values there, and each reads only what it has itself written.
    """
    first = workspace.weights + (tl.program_id(0) * S.config.K_padded + start) * S.shape.weight_rows
    return first + (tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :])


@jit
def load_h_slice(published, start, WIDTH: tl.constexpr, tile, S: tl.constexpr):
    """Loads [WIDTH, BB] of the group's h. Other programs wrote it, so the load must bypass the L1 cache."""
    k = start + tl.arange(0, WIDTH)[None, :]
    pointers, mask = published + tile.rows * S.shape.H_padded + k, tile.row_mask & (k < S.shape.H_padded)
    return tl.trans(tl.load(pointers, mask, 0.0, cache_modifier=".cg"))


@jit
def split_gates(product, S: tl.constexpr):
    """Splits [BB, weight_rows] into one [BB, BH] tile for each gate."""
    if S.shape.gates_padded == 1:
        return (product,)
    else:
        even, odd = tl.split(tl.reshape(product, (S.shape.BB, S.shape.BH, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        return (first, second, third, fourth)[: S.shape.G]


@jit
def join_gates(d_rh, dtype: tl.constexpr, tile, S: tl.constexpr):
    """Joins one [BB, BH] tile for each gate into [BB, weight_rows], ready to be multiplied."""
    d = [round_to_tf32(block, S).to(dtype) for block in d_rh]
    if S.shape.gates_padded == 1:
        return d[0]
    else:
        for _ in tl.static_range(len(d_rh), 4):
            d += (tile.zero.to(dtype),)
        return tl.reshape(tl.join(tl.join(d[0], d[2]), tl.join(d[1], d[3])), (S.shape.BB, 4 * S.shape.BH))


@jit
def send_partial_dh(partial, start, workspace, sync_step, S: tl.constexpr):
    """Stores [WIDTH, BB] partial sums of dh, for the units from `start`, where the programs that own them will look."""
    BB: tl.constexpr = S.shape.BB
    BH: tl.constexpr = S.shape.BH
    k, rows = start + tl.arange(0, partial.shape[0])[None, :], tl.arange(0, BB)[:, None]
    slot = (k // BH * S.shape.tiles + tl.program_id(0)) * BB * BH
    pointers = _partial_dh(workspace, sync_step, S) + (slot + rows * BH + k % BH)
    tl.store(pointers, tl.trans(partial), k < S.shape.H_padded)


@jit
def reduce_partial_dh(_, workspace, sync_step, tile, S: tl.constexpr):
    """Waits for every program's partial sums for this tile, and adds them up."""
    BB: tl.constexpr = S.shape.BB
    BH: tl.constexpr = S.shape.BH
    wait(workspace, 0, sync_step, S)
    first = (
        _partial_dh(workspace, sync_step, S)
        + tl.program_id(0) * S.shape.tiles * BB * BH
        + (tile.rows * BH + tl.arange(0, BH)[None, :])
    )
    dh = tile.zero
    for sender in tl.static_range(S.shape.tiles):
        dh += tl.load(first + sender * BB * BH, cache_modifier=".cg")
    return tl.where(tile.units < S.shape.H, dh, 0.0)


@jit
def _partial_dh(workspace, sync_step, S: tl.constexpr):
    """This step's buffer, which is [receiver, sender, BB, BH]."""
    SIZE: tl.constexpr = S.shape.tiles * S.shape.tiles * S.shape.BB * S.shape.BH
    return workspace.partials + (tl.program_id(1) * 2 + (sync_step & 1)) * SIZE
