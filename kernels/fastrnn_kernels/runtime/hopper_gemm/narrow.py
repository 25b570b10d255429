"""The gradients of two weights whose results have the same gradient, from one reading of it: d.T @ [x, h].

d        [M, N]
x, h     [M, any]. Side by side, h starts at the first whole box after x. A box is 128 bytes of each row of a block
partial  [splits, N, whole tiles of columns] fp32

A program sums one tile of 256 x 128 over one split of the rows. One warp loads, and two warpgroups each multiply half
of the tile. In TF32, wgmma needs factors in shared memory to be contiguous along the sum, which neither is. So d goes
through registers, and a third warpgroup transposes the other factor. Both are rounded to nearest on the way.
"""

# mypy: allow-untyped-defs
from __future__ import annotations

from ..._compat.hopper import mbarrier, tma_load
from ..._compat.triton import constexpr_function, fence_async_shared, gl, gluon_jit, warpgroup_mma, warpgroup_mma_wait
from ...device.matmul import to_tf32
from .pipeline import claim, new_ring, receive, release, share


@gluon_jit(do_not_specialize=["M", "N", "x_boxes", "tile_columns"])
def weight_gradients(partial, d, x, h, M, N, x_boxes, tile_columns, DTYPE_NAME: gl.constexpr):
    """The dtype's name only tells the launcher which kernel this is."""
    DTYPE: gl.constexpr = d.dtype
    BLOCK: gl.constexpr = d.block_type.shape[0]
    tiles, width = gl.cdiv(N, 256) * tile_columns, tile_columns * 128
    split, tile = gl.program_id(0) // tiles, gl.program_id(0) % tiles
    n, column = tile // tile_columns * 256, tile % tile_columns * 128
    first, blocks = share(gl.cdiv(M, BLOCK), gl.num_programs(0) // tiles, split)
    target = partial + (split * N + n).to(gl.int64) * width + column, N - n, tile_columns

    # The two halves of a block of d go with the same slot of the ring.
    halves = gl.allocate_shared_memory(DTYPE, [8, BLOCK, 128], d.layout)
    ring = new_ring(gl.allocate_shared_memory(DTYPE, [4, BLOCK, 128], x.layout), 4, 3 if DTYPE.is_fp32() else 2)
    if DTYPE.is_fp32():
        transposed = new_ring(gl.allocate_shared_memory(DTYPE, [2, 128, BLOCK], x.layout), 2, 2)
        gl.warp_specialize(
            [
                (_transpose, (ring, transposed, blocks)),
                (_multiply_in_tf32, (halves, ring, transposed, target, blocks, 0)),
                (_multiply_in_tf32, (halves, ring, transposed, target, blocks, 1)),
                (_load, (halves, ring, d, x, h, n, column, x_boxes, first, blocks)),
            ],
            [4, 4, 1],
            [200, 200, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (halves, ring, target, blocks, 0)),
                (_multiply, (halves, ring, target, blocks, 1)),
                (_load, (halves, ring, d, x, h, n, column, x_boxes, first, blocks)),
            ],
            [4, 1],
            [232, 24],
        )


@gluon_jit
def _load(halves, ring, d, x, h, n, column, x_boxes, first, blocks):
    BLOCK: gl.constexpr = x.block_type.shape[0]
    BOX: gl.constexpr = x.block_type.shape[1]
    for count in range(blocks):
        slot, full = claim(ring, count)
        mbarrier.expect(full, 3 * d.block_type.nbytes)
        m = (first + count) * BLOCK
        for half in gl.static_range(2):
            tma_load(d, [m, n + 128 * half], full, halves.index(2 * slot + half))
        for start in gl.static_range(0, 128, BOX):
            box, in_h = ring[0].index(slot).slice(start, BOX, 1), column + start - x_boxes * BOX
            if in_h < 0:
                tma_load(x, [m, column + start], full, box)
            else:
                tma_load(h, [m, in_h], full, box)


@gluon_jit
def _multiply(halves, ring, target, blocks, HALF: gl.constexpr):
    sums = gl.zeros([128, 128], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
    for count in range(blocks):
        slot = receive(ring, count)
        sums = warpgroup_mma(halves.index(2 * slot + HALF).permute((1, 0)), ring[0].index(slot), sums)
        release(ring, count)
    _store(sums, target, HALF)


@gluon_jit
def _transpose(ring, transposed, blocks):
    for count in range(blocks):
        block = ring[0].index(receive(ring, count)).load(gl.BlockedLayout([4, 1], [1, 32], [1, 4], [0, 1]))
        slot, full = claim(transposed, count)
        transposed[0].index(slot).store(to_tf32(block, True).permute(1, 0))
        fence_async_shared()
        mbarrier.arrive(full)
        release(ring, count)


@constexpr_function
def _block_layout():
    """wgmma's layout for its left factor, with d's columns reordered for loads of 16 bytes without conflicts."""
    registers, lanes = [[0, 1], [0, 2], [4, 0], [8, 0], [16, 0]], [[1, 0], [2, 0], [0, 16], [0, 4], [0, 8]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 32], [0, 64]], [], [32, 128])


@gluon_jit
def _multiply_in_tf32(halves, ring, transposed, target, blocks, HALF: gl.constexpr):
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 8])
    sums = gl.zeros([128, 128], gl.float32, SUMS)
    for count in range(blocks):
        block = halves.index(2 * receive(ring, count) + HALF).load(_block_layout())
        block = block.reshape(32, 4, 2, 4, 2, 2).permute(4, 1, 5, 3, 2, 0).reshape(128, 32)
        block = to_tf32(gl.convert_layout(block, gl.DotOperandLayout(0, SUMS, 1), assert_trivial=True), True)
        factor = transposed[0].index(receive(transposed, count)).permute((1, 0))
        pending = warpgroup_mma(block, factor, sums, is_async=True)
        release(ring, count)
        sums, _ = warpgroup_mma_wait(0, deps=[pending, block])
        release(transposed, count)
    _store(sums.reshape(2, 4, 2, 4, 2, 128).permute(1, 4, 3, 0, 2, 5).reshape(128, 128), target, HALF)


@gluon_jit
def _store(sums, target, HALF: gl.constexpr):
    corner, height, tile_columns = target
    rows = 128 * HALF + gl.arange(0, 128, gl.SliceLayout(1, sums.type.layout))[:, None]
    columns = gl.arange(0, 128, gl.SliceLayout(0, sums.type.layout))[None, :]
    gl.store(gl.multiple_of(corner, 16) + rows * tile_columns * 128 + columns, sums, rows < height)
