"""The layouts, and the order of the weights' rows that makes a product's layout the tile's.

A product consists of *parts*, each the size of a tile: the gates forward, and the tiles of a team backward. The tensor
cores give a thread 2 of every 8 columns. A tile gives it a run of neighbouring units, which it loads and stores at
once. The weights' rows are permuted on their way into shared memory, so that these are the same elements.
"""

from __future__ import annotations

from ..._compat.triton import constexpr_function, gl, gluon_jit
from ...device.matmul import deinterleave
from ..gluon.layouts import across, blocked, down


@constexpr_function
def tile_layout(S):
    BB, BH, run = int(S.shape.BB), int(S.shape.BH), int(S.config.run)
    units = BH // int(S.config.warps_across)
    registers = [*across(1, run), [8, 0], *across(4 * run, units)]
    lanes, warps = across(run, 4 * run) + down(1, 8), down(16, BB) + across(units, BH)
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [BB, BH])


@constexpr_function
def product_layout(P):
    wide = int(P.config.warps_across)
    version, shape = (
        (3, [16, int(P.slices.weight_rows) // wide, 256 // int(P.config.factor_bits)])
        if P.config.uses_wgmma
        else (2, [16, 8])
    )
    return gl.NVMMADistributedLayout([version, 0], [int(P.shape.warps) // wide, wide], shape)


@constexpr_function
def factor_layout(side, P):
    return gl.DotOperandLayout(side, product_layout(P), 32 // int(P.config.factor_bits))


@constexpr_function
def shared_layout(P):
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=int(P.config.factor_bits), rank=2)


@constexpr_function
def copy_layout(P):
    """Each thread copies 16 bytes of a slice at once."""
    run = 128 // int(P.config.factor_bits)
    return blocked(int(P.config.BK) // run, int(P.shape.warps), 1, run)


@constexpr_function
def polling_layout(P):
    """Four threads share a batch row."""
    return blocked(4, int(P.shape.warps), 1)


@gluon_jit
def to_product_order(weights, P: gl.constexpr):
    """Permutes the rows of [parts * BH, BK]."""
    RUN: gl.constexpr = P.config.run
    PARTS: gl.constexpr = P.slices.gates_padded
    ACROSS: gl.constexpr = P.config.warps_across
    weights = gl.reshape(weights, (PARTS, ACROSS, P.shape.BH // (4 * RUN * ACROSS), 4, RUN // 2, 2, P.config.BK))
    return gl.reshape(gl.permute(weights, (1, 0, 2, 4, 3, 5, 6)), (P.slices.weight_rows, P.config.BK))


@gluon_jit
def to_tiles(product, P: gl.constexpr):
    """Undoes that permutation, and returns a tile for each part. No value moves between threads."""
    BB: gl.constexpr = P.shape.BB
    RUN: gl.constexpr = P.config.run
    PARTS: gl.constexpr = P.slices.gates_padded
    ACROSS: gl.constexpr = P.config.warps_across
    product = gl.reshape(product, (BB, ACROSS, PARTS, P.shape.BH // (4 * RUN * ACROSS), RUN // 2, 4, 2))
    product = gl.reshape(gl.permute(product, (0, 1, 3, 5, 4, 6, 2)), (BB, P.shape.BH * PARTS))
    return [gl.convert_layout(part, tile_layout(P), assert_trivial=True) for part in deinterleave(product, P)]


@gluon_jit
def thread_order(rows, units, WIDTH: gl.constexpr, P: gl.constexpr):
    """A place for each element of a tile, such that a warp covers neighbouring places with WIDTH units a thread."""
    RUN: gl.constexpr = P.config.run
    access = (rows // 8 * (P.shape.BH // (4 * RUN)) + units // (4 * RUN)) * (RUN // WIDTH) + units % RUN // WIDTH
    return (access * 32 + rows % 8 * 4 + units // RUN % 4) * WIDTH + units % WIDTH


@gluon_jit
def add_folded(total, term, S: gl.constexpr):
    """Adds both of a thread's rows of a tile to one total, which halves the registers that a sum over time takes.

    Without the impure move, LLVM delays the addition to the end of the step, and holds the term until then.
    """
    total += gl.sum(gl.reshape(term, (S.shape.BB // 16, 2, 8, S.shape.BH)), 1)
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], gl.float32, False, 1)


@gluon_jit
def unfold(folded, S: gl.constexpr):
    """A tile with the same sum over its rows."""
    pairs = gl.permute(gl.join(folded, gl.zeros_like(folded)), (0, 3, 1, 2))
    return gl.convert_layout(gl.reshape(pairs, (S.shape.BB, S.shape.BH)), tile_layout(S), assert_trivial=True)
