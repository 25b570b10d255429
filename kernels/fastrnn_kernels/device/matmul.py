"""The parts of a product that the engines share. P describes the product, and everything happens within one head.

A matrix is stored as in torch, with a row for each result. A program's weights are the rows for its own units,
interleaved: row n is gate n % gates_padded of unit n // gates_padded.

They are always the left operand, because wgmma needs 64 rows and a tile has fewer batch rows.

Forward, a program multiplies its weights by the whole operand of its group. Backward, it multiplies their transpose by
its own gate gradients, which gives a partial sum of the operand's gradient for every unit. The programs then
reduce-scatter these: each sends every other the partial sums for its units, and adds up those it receives in a fixed
order, which is deterministic.
"""

from __future__ import annotations

from .._compat.triton import INTERPRETED, constexpr_function, jit, tl
from .sync import partials_buffer, wait
from .tile import own_head, own_tile

_INTERPRETED = tl and tl.constexpr(INTERPRETED)


@jit
def round_to_tf32(x, P: tl.constexpr):
    return to_tf32(x, P.config.is_for_hopper) if P.config.rounds_to_tf32 else x


@jit
def to_tf32(x, IS_FOR_HOPPER: tl.constexpr):
    """The tensor cores truncate fp32 to TF32, which biases every product towards zero. This rounds to nearest first."""
    if x.dtype == tl.float32 and not _INTERPRETED:
        PTX: tl.constexpr = "cvt.rn.tf32.f32 $0, $1;" if IS_FOR_HOPPER else "cvt.rna.tf32.f32 $0, $1;"
        x = tl.inline_asm_elementwise(PTX, "=r,r", [x], tl.float32, is_pure=True, pack=1)
    return x


@jit
def dot(a, b, total, P: tl.constexpr):
    if _INTERPRETED:  # the interpreter's bf16 matmul is wrong
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total)
    elif P.config.avoids_tensor_memory:  # Triton uses it only for a left operand of 64 rows or more
        product = tl.trans(tl.dot(tl.trans(b), tl.trans(a), input_precision="tf32x3"))
        return product if total is None else total + product
    else:
        return tl.dot(a, b, total, input_precision="tf32x3" if P.shape.precision == "fp32" else "tf32")


@jit
def gather_weights(weight, n, k, P: tl.constexpr):
    """Loads columns k of this program's rows n, unrounded.

    In a team, its mate's rows lie between its own, and it has half of the columns.
    """
    owner = own_tile(P)
    if P.shape.team > 1:
        owner, n, k = owner ^ n % 2, n // 2, owner % 2 * P.slices.K_padded + k
    gate, unit = n % P.slices.gates_padded, owner * P.shape.BH + n // P.slices.gates_padded
    return _load_unrounded(weight, gate, unit, k, P)


@jit
def load_weights_at(weight, gate, unit, k, P: tl.constexpr):
    """Loads the weights that take unit k of the operand to a gate's unit. Those that do not exist are zero."""
    return round_to_tf32(_load_unrounded(weight, gate, unit, k, P), P)


@jit
def _load_unrounded(weight, gate, unit, k, P: tl.constexpr):
    mask = (gate < P.product.G) & (unit < P.product.N) & (k < P.product.K)
    row = (gate * P.shape.heads + own_head(P)) * P.product.N + unit
    return tl.load(weight + row * P.product.K + k, mask, 0.0)


@jit
def load_weight_slice(weight, start, WIDTH: tl.constexpr, P: tl.constexpr):
    """Loads WIDTH columns of all of this program's rows."""
    rows, columns = tl.arange(0, P.slices.weight_rows)[:, None], start + tl.arange(0, WIDTH)[None, :]
    return round_to_tf32(gather_weights(weight, rows, columns, P), P)


@jit
def packed_slice_at(workspace, start, ROWS: tl.constexpr, COLUMNS: tl.constexpr, P: tl.constexpr):
    """Pointers to the slice that begins at column `start`, in this program's packed copy of its weights.

    Programs that own the same units write the same values there, and each reads only what it has itself written.
    """
    copy = (tl.program_id(0) * P.shape.products + P.product.index) * P.config.packed_size
    first = workspace.weights + (copy + start * P.slices.weight_rows)
    return first + (tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :])


@jit
def load_operand_slice(published, start, WIDTH: tl.constexpr, tile, P: tl.constexpr):
    """Loads [WIDTH, BB] of the group's operand. Other programs wrote it, so the load must bypass the L1 cache."""
    k = start + tl.arange(0, WIDTH)[None, :]
    pointers, mask = published + tile.rows * P.product.row_width + k, tile.row_mask & (k < P.product.K_aligned)
    return tl.trans(tl.load(pointers, mask, 0.0, cache_modifier=".cg"))


@jit
def split_gates(product, P: tl.constexpr):
    """Splits [BB, weight_rows] into one [BB, BH] tile for each gate."""
    return deinterleave(product, P)[: P.product.G]


@jit
def deinterleave(product, P: tl.constexpr):
    """The same, with the gates that are only padding. Each round takes one bit of the gate's index."""
    parts = (product,)
    for _ in tl.static_range(P.slices.gate_bits):
        evens, odds = (), ()
        for n in tl.static_range(len(parts)):
            even, odd = tl.split(tl.reshape(parts[n], (P.shape.BB, parts[n].shape[1] // 2, 2)))
            evens += (even,)
            odds += (odd,)
        parts = evens + odds
    return parts


@jit
def join_gates(d_gates, dtype: tl.constexpr, tile, P: tl.constexpr):
    """Joins one [BB, BH] tile for each gate into [BB, weight_rows], ready to be multiplied."""
    parts = [(block if P.config.scales else round_to_tf32(block, P)).to(dtype) for block in d_gates]
    for _ in tl.static_range(P.product.G, P.slices.gates_padded):
        parts += (tile.zero.to(dtype),)
    if P.slices.gate_bits == 0:
        return parts[0]
    else:
        return tl.reshape(join_all(parts), (P.shape.BB, P.slices.gates_padded * P.shape.BH))


@jit
def join_all(parts):
    """Joins a power of two of tensors along new last axes. Once those are flattened, part n has index n."""
    for _ in tl.static_range(_log2(len(parts))):
        pairs = ()
        for n in tl.static_range(len(parts) // 2):
            pairs += (tl.join(parts[n], parts[n + len(parts) // 2]),)
        parts = pairs
    return parts[0]


@constexpr_function
def _log2(n):
    return n.bit_length() - 1


@jit
def send_partial_sums(partial, start, workspace, sync_step, P: tl.constexpr):
    """Stores [WIDTH, BB] partial sums, for the units from `start`. The buffer is [receiver, sender, BB, BH]."""
    BB: tl.constexpr = P.shape.BB
    BH: tl.constexpr = P.shape.BH
    k, rows = start + tl.arange(0, partial.shape[0])[None, :], tl.arange(0, BB)[:, None]
    slot = (k // BH * P.shape.tiles + own_tile(P)) * BB * BH
    pointers = partials_buffer(workspace, sync_step, P) + (slot + rows * BH + k % BH)
    tl.store(pointers, tl.trans(partial), k < P.product.K_aligned)


@jit
def reduce_partial_sums(_, workspace, sync_step, tile, P: tl.constexpr):
    """Waits for every program's partial sums for this tile, and adds them up."""
    BB: tl.constexpr = P.shape.BB
    BH: tl.constexpr = P.shape.BH
    wait(workspace, sync_step, P)
    own = partials_buffer(workspace, sync_step, P) + own_tile(P) * P.shape.tiles * BB * BH
    first = own + (tile.rows * BH + tl.arange(0, BH)[None, :])
    total = tile.zero
    for sender in tl.static_range(P.shape.tiles):
        total += tl.load(first + sender * BB * BH, cache_modifier=".cg")
    return tl.where(tile.units < P.product.K, total, 0.0)
