"""The all-gather of an operand among the programs of a group.

A *block* is a program's tile of the operand, or backward of one gate's gradient. The programs store their blocks side
by side, as fragments (layouts.py). A thread then loads just what the same thread of each other program has stored, 16
bytes at a time, and hands it to the tensor cores. So the operand never passes through shared memory, and a warp waits
only for the warps that have the same rows. Each such set has a counter, which works as device/sync.py describes.

In TF32 the blocks are fp16, as in engines/gluon/mma.py. Agreeing on a scale would take an exchange of its own. So each
program scales each of its rows by a power of four, and the reader brings them all to the smallest of those scales.
That factor can be too small for fp16, and the reader multiplies by its square root twice. A *root* is the square root
of a scale's inverse. A number that is at least 2^-28 of the largest in its row stays exact.
"""

from __future__ import annotations

from ..._compat.triton import constexpr_function, gl, gluon_jit
from ...device.scaling import exponent, reciprocal
from ...device.sync import COUNTER_STRIDE, buffer_index, issue_loads
from ...device.tile import own_tile
from ..gluon.layouts import arange_2d, blocked
from .layouts import (
    factor_layout,
    fragments_layout,
    from_fragments,
    product_layout,
    runs_layout,
    tile_layout,
    to_fragments,
    to_tiles,
)
from .pipeline import multiply, start_loading, start_streaming, sync_warp

_COUNTER_STRIDE = gl and gl.constexpr(COUNTER_STRIDE)


@gluon_jit
def send(blocks, workspace, sync_step, P: gl.constexpr):
    """Stores this program's blocks for the group, and arrives at the barrier."""
    SIZE: gl.constexpr = 16 * P.shape.BH
    if P.config.scales:
        blocks = _scaled(blocks, workspace, sync_step, P)
    pointers = _fragments(workspace, sync_step, P) + own_tile(P) * len(blocks) * SIZE
    pointers += arange_2d(SIZE, 1, fragments_layout(P))
    for n in gl.static_range(len(blocks)):
        gl.store(pointers + n * SIZE, to_fragments(blocks[n].to(pointers.dtype.element_ty), P))
    sync_warp()  # orders every thread's stores before the one thread's release
    if P.shape.tiles > 1:
        PTX: gl.constexpr = """{ .reg .pred p; mov.u32 $0, %laneid; setp.eq.u32 p, $0, 0;
            @p red.release.gpu.global.add.u32 [$1], 1; }"""
        gl.inline_asm_elementwise(PTX, "=&r,l", [_counter(workspace, P)], gl.int32, False, 1)


@gluon_jit
def gathered_product(loaded, member, workspace, sync_step, P: gl.constexpr):
    """Waits for all blocks, multiplies this member's share of them, and returns a tile for each part."""
    weights, weight_inverses = loaded
    start_streaming(weights, workspace, P)
    places, first = arange_2d(16 * P.config.BK, 1, fragments_layout(P)), member * P.slices.K_padded
    source = _fragments(workspace, sync_step, P) + 16 * first + places, places, P.slices.width - first
    if P.shape.tiles > 1:
        operands = [_counter(workspace, P), (sync_step + 1) * P.shape.tiles]
        gl.inline_asm_elementwise(_wait_ptx(P.config.max_spins), "=&r,l,r", operands, gl.int32, False, 1)
    if P.config.scales:
        roots = _load_roots(member, workspace, sync_step, P)
        started = start_loading(_load_fragments, source, P)
        issue_loads()
        ratios, inverse = _common_scale(roots, P)
        product = multiply(weights, started, _load_fragments, source, _rescaled, ratios, workspace, P)
        product *= weight_inverses.load(gl.SliceLayout(0, product_layout(P)))[None, :]
        return [part * inverse for part in to_tiles(product, P)]
    else:
        return to_tiles(multiply(weights, (), _load_fragments, source, _unscaled, (), workspace, P), P)


@constexpr_function
def _wait_ptx(max_spins):
    """The difference stays right when the counter wraps around."""
    return f"""{{ .reg .pred p; .reg .b32 n; mov.b32 n, 0;
        AGAIN: add.u32 n, n, 1; setp.gt.u32 p, n, {max_spins}; @p trap;
        ld.acquire.gpu.global.b32 $0, [$1]; sub.s32 $0, $0, $2; setp.lt.s32 p, $0, 0; @p bra.uni AGAIN; }}"""


@gluon_jit
def _load_fragments(source, n: gl.constexpr, P: gl.constexpr):
    pointers, places, width = source
    START: gl.constexpr = n * P.config.BK
    if (P.shape.team - 1) * P.slices.K_padded + START + P.config.BK <= P.slices.width:
        return gl.load(pointers + 16 * START, cache_modifier=".cg")
    else:
        return gl.load(pointers + 16 * START, places < 16 * (width - START), 0.0, cache_modifier=".cg")


@gluon_jit
def _unscaled(fragments, _, n: gl.constexpr, P: gl.constexpr):
    return from_fragments(fragments, P)


@gluon_jit
def _scaled(blocks, workspace, sync_step, P: gl.constexpr):
    """Brings each row's largest number to between 2^14 and 2^16, and stores the roots, once for each block."""
    largest = gl.abs(blocks[0])
    for n in gl.static_range(1, len(blocks)):
        largest = gl.maximum(largest, gl.abs(blocks[n]))
    biased = exponent(gl.max(largest, 1) * 1.001) >> 23  # the margin keeps it from being rounded up to 2^16
    root = (gl.maximum((biased + 127 - 14) >> 1, 64) << 23).to(gl.float32, bitcast=True)[:, None]

    COUNT: gl.constexpr = 4 if len(blocks) <= 4 else 8
    SHARE: gl.constexpr = P.slices.K_padded // P.shape.BH
    LAYOUT: gl.constexpr = runs_layout(COUNT, 1, P)
    own = arange_2d(COUNT, 1, LAYOUT)
    block = own_tile(P) * len(blocks) + own
    pointers = _roots(block // SHARE, block % SHARE, LAYOUT, workspace, sync_step, P)
    is_read = (own < len(blocks)) & (block < P.shape.team * SHARE)
    gl.store(pointers, gl.convert_layout(root, LAYOUT, assert_trivial=True).to(gl.bfloat16), is_read)
    scale = reciprocal(root) * reciprocal(root)
    return [block * scale for block in blocks]


@gluon_jit
def _load_roots(member, workspace, sync_step, P: gl.constexpr):
    """A tensor for each four slices. Each of a row's four threads has the roots of one slice's blocks."""
    BLOCKS: gl.constexpr = P.config.BK // P.shape.BH
    LAYOUT: gl.constexpr = runs_layout(4 * BLOCKS, BLOCKS, P)
    pointers, roots = _roots(member, arange_2d(4 * BLOCKS, 1, LAYOUT), LAYOUT, workspace, sync_step, P), ()
    for n in gl.static_range(0, P.slices.count, 4):
        roots += (gl.load(pointers + 16 * n * BLOCKS, cache_modifier=".cg"),)
    sync_warp()  # the first slice needs them, so they must be loaded first
    return roots


@gluon_jit
def _common_scale(roots, P: gl.constexpr):
    """Each root over its row's largest, and the inverse of that one's scale."""
    roots = [root.to(gl.float32) for root in roots]
    largest = roots[0]
    for n in gl.static_range(1, len(roots)):
        largest = gl.maximum(largest, roots[n])
    largest = gl.max(largest, 1)
    ratios = [(root * reciprocal(largest)[:, None]).to(gl.float16) for root in roots]
    return ratios, gl.convert_layout(largest * largest, gl.SliceLayout(1, tile_layout(P)), assert_trivial=True)[:, None]


@gluon_jit
def _rescaled(fragments, ratios, n: gl.constexpr, P: gl.constexpr):
    BB: gl.constexpr = P.shape.BB
    BLOCKS: gl.constexpr = P.config.BK // P.shape.BH
    left = gl.reshape(from_fragments(fragments, P), (BB, BLOCKS, P.shape.BH // 8, 4, 2))  # axis 3 is a row's threads
    ratio = gl.inline_asm_elementwise(_broadcast_ptx(n % 4), "=r,r", [ratios[n // 4]], gl.float16, True, 2)
    ratio = gl.permute(gl.reshape(ratio, (BB, 4, BLOCKS)), (0, 2, 1))
    ratio = gl.convert_layout(ratio, gl.SliceLayout(2, gl.SliceLayout(4, left.type.layout)), assert_trivial=True)
    PTX: gl.constexpr = "{ .reg .b32 t; mul.f16x2 t, $1, $2; mul.f16x2 $0, t, $2; }"
    operands = [left, gl.expand_dims(gl.expand_dims(ratio, 2), 4)]
    left = gl.inline_asm_elementwise(PTX, "=r,r,r", operands, gl.float16, True, 2)
    return gl.convert_layout(gl.reshape(left, (BB, P.config.BK)), factor_layout(0, P), assert_trivial=True)


@constexpr_function
def _broadcast_ptx(thread):
    """From one of a row's four threads to all four."""
    return f"shfl.sync.idx.b32 $0, $1, {thread}, 0x1c1f, -1;"


@gluon_jit
def _fragments(workspace, sync_step, P: gl.constexpr):
    """[warps, 1] pointers to this step's fragments, for one product within this head."""
    warp = buffer_index(sync_step, P) * P.shape.warps + arange_2d(P.shape.warps, 0, fragments_layout(P))
    return workspace.shared_rows + warp * (16 * P.config.shared_width)


@gluon_jit
def _roots(member, block, LAYOUT: gl.constexpr, workspace, sync_step, P: gl.constexpr):
    """Pointers to each row's root of a block in a member's share. They are [team, warps, fours of slices, 16, FOUR]."""
    FOUR: gl.constexpr = 4 * P.config.BK // P.shape.BH
    rows = arange_2d(P.shape.BB, 0, LAYOUT)
    warp = (buffer_index(sync_step, P) * P.shape.team + member) * P.shape.warps + rows // 16
    return workspace.scales + (
        warp * 16 * P.config.roots_width + (block // FOUR * 16 + rows % 16) * FOUR + block % FOUR
    )


@gluon_jit
def _counter(workspace, P: gl.constexpr):
    """[warps, 1]. They follow the counters of device/sync.py, of which this engine uses those for the norms."""
    first = gl.num_programs(1) * P.shape.barriers + buffer_index(0, P) // 2 * P.shape.warps
    LAYOUT: gl.constexpr = blocked(32, P.shape.warps, 1)  # Triton 3.6 would arrive once for each element of a run
    return workspace.counters + (first + arange_2d(P.shape.warps, 0, LAYOUT)) * _COUNTER_STRIDE
