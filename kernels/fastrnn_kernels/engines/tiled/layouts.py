"""The layouts, and the order of the weights' rows that makes a product's layout the tile's.

A product consists of *parts*, each the size of a tile: the gates forward, and the tiles of a team backward. The tensor
cores give a thread 2 of every 8 columns. A tile gives it a run of neighbouring units, which it loads and stores at
once. The weights' rows are permuted on their way into shared memory, so that these are the same elements.

The operand is the left factor, of which a thread has 2 of every 8 columns too. So the weights' columns are permuted
in the same way, and a tile is a left factor as it stands. A *fragment* is 16 of its columns in a warp's 16 rows, which
is 16 bytes for each thread.
"""

from __future__ import annotations

from ..._compat.triton import constexpr_function, gl, gluon_jit
from ...device.matmul import deinterleave
from ..gluon.layouts import across, blocked, down


@constexpr_function
def tile_layout(S):
    return runs_layout(S.shape.BH, S.config.run, S)


@constexpr_function
def runs_layout(columns, run, S):
    """A warp has 16 rows. Four threads share rows g and g + 8, and take turns at `run` neighbouring columns."""
    BB, columns, run = int(S.shape.BB), int(columns), int(run)
    registers, lanes = [*across(1, run), [8, 0], *across(4 * run, columns)], across(run, 4 * run) + down(1, 8)
    return gl.DistributedLinearLayout(registers, lanes, down(16, BB), [], [BB, columns])


@constexpr_function
def product_layout(P):
    instruction = [16, int(P.slices.weight_rows), 256 // int(P.config.factor_bits)]
    version, shape = (3, instruction) if P.config.uses_wgmma else (2, [16, 8])
    return gl.NVMMADistributedLayout([version, 0], [int(P.shape.warps), 1], shape)


@constexpr_function
def fragments_layout(P):
    """Each warp has a row of fragments."""
    return gl.BlockedLayout([1, 8], [1, 32], [int(P.shape.warps), 1], [1, 0])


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


@gluon_jit
def to_product_order(weights, P: gl.constexpr):
    """Permutes the rows of [parts * BH, BK], and its columns as `to_factor` does."""
    RUN: gl.constexpr = P.config.run
    weights = gl.reshape(weights, (P.slices.weight_rows // (4 * RUN), 4, RUN // 2, 2, P.config.BK))
    weights = gl.reshape(gl.permute(weights, (0, 2, 1, 3, 4)), (P.slices.weight_rows, P.config.BK))
    return _permute_columns(weights, P)


@gluon_jit
def to_factor(runs, P: gl.constexpr):
    """Makes the left factor of a tensor in `runs_layout`. No value moves between threads."""
    return gl.convert_layout(_permute_columns(runs, P), factor_layout(0, P), assert_trivial=True)


@gluon_jit
def _permute_columns(x, P: gl.constexpr):
    """Brings each thread's run to the columns that the tensor cores take from that thread, a word at a time."""
    RUN: gl.constexpr = P.config.run
    WORD: gl.constexpr = 32 // P.config.factor_bits
    runs = gl.reshape(x, (x.shape[0], x.shape[1] // (4 * RUN), 4, RUN // WORD, WORD))
    return gl.reshape(gl.permute(runs, (0, 1, 3, 2, 4)), x.shape)


@gluon_jit
def to_fragments(tile, P: gl.constexpr):
    """[warps, 16 * BH]: each 16 columns of the left factor, in the order of the threads and their registers."""
    split = gl.reshape(_permute_columns(tile, P), (P.shape.warps, 2, 8, P.shape.BH // 16, 2, 4, 2))
    fragments = gl.reshape(gl.permute(split, (0, 3, 2, 5, 4, 1, 6)), (P.shape.warps, 16 * P.shape.BH))
    return gl.convert_layout(fragments, fragments_layout(P), assert_trivial=True)


@gluon_jit
def from_fragments(fragments, P: gl.constexpr):
    """The left factor that these fragments make up."""
    split = gl.reshape(fragments, (P.shape.warps, fragments.shape[1] // 256, 8, 4, 2, 2, 2))
    factor = gl.reshape(gl.permute(split, (0, 5, 2, 1, 4, 3, 6)), (P.shape.BB, fragments.shape[1] // 16))
    return gl.convert_layout(factor, factor_layout(0, P), assert_trivial=True)


@gluon_jit
def to_tiles(product, P: gl.constexpr):
    """Undoes the rows' permutation, and returns a tile for each part. No value moves between threads."""
    BB: gl.constexpr = P.shape.BB
    RUN: gl.constexpr = P.config.run
    PARTS: gl.constexpr = P.slices.gates_padded
    product = gl.reshape(product, (BB, PARTS, P.shape.BH // (4 * RUN), RUN // 2, 4, 2))
    product = gl.reshape(gl.permute(product, (0, 2, 4, 3, 5, 1)), (BB, P.shape.BH * PARTS))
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
