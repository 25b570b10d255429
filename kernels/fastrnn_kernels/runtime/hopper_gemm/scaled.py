"""out = a @ b in TF32, on the fp16 tensor cores, which are twice as fast.

a       [P, R] fp32
b       [R, Q]: the scaled fp16 copy that scaling.py makes, with its `floors` and `inverses`
out     [P, Q] fp32
proven  [tiles, 2]: whether each half of a tile is as accurate as in TF32. scaling.py computes the others again

fp16 has TF32's mantissa, so a number that a power of two brings into its normal range is rounded just as TF32 rounds
it. Each row of `a` is scaled by its *limit*, which is at least its largest magnitude so far. If a limit grows, the
row's sums are scaled down to match. So `a` never overflows.

A number that underflows is off by up to 2^-25. Over a whole sum, that can amount to 2^-25 times the sum of the column's
|b|, and 2^-25 times the scaled limit for each b that underflows. TF32's own bound is 2^-10 times the sum of |a||b|,
and no partial sum is larger than the sum of |a||b|. So a row is proven once all its partial sums reach 2^11 times
that loss, which the floors give. That usually happens after the first block, and must happen again if the limit grows.
An infinity in either factor is never proven.

This does not serve a weight's gradient. Where the gradient vanishes over time, a few terms make up each long sum, and
most tiles fail the proof.

A tile has 128 rows, and goes through the sum in blocks of 64. One warp loads, and two warpgroups each multiply half of
the tile. wgmma's width is a power of two here, so a tile of 192 columns has three *pieces*.
"""

# mypy: allow-untyped-defs, disable-error-code="assignment"
from __future__ import annotations

from ..._compat.hopper import mbarrier, tma, tma_load, tma_store
from ..._compat.triton import (
    constexpr_function,
    fence_async_shared,
    gl,
    gluon_jit,
    tl,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from ...device.scaling import exponent, scales
from .pipeline import claim, new_ring, receive, release


@gluon_jit(do_not_specialize=["P", "R", "Q"])
def multiply(floors, inverses, proven, a, b, out, P, R, Q, TILE_WIDTH: gl.constexpr):
    WIDTH: gl.constexpr = b.block_type.shape[1]
    a_ring = new_ring(gl.allocate_shared_memory(gl.float32, [3 * 2, 64, 64], a.layout), 3, 2)
    b_ring = new_ring(gl.allocate_shared_memory(gl.float16, [3 * TILE_WIDTH // WIDTH, 64, WIDTH], b.layout), 3, 2)
    upper = gl.allocate_shared_memory(gl.float32, [2, 64, 32], out.layout)
    lower = gl.allocate_shared_memory(gl.float32, [2, 64, 32], out.layout)
    work = gl.cdiv(P, 128), gl.cdiv(Q, TILE_WIDTH), gl.cdiv(R, 64)  # rows and columns of tiles, and blocks
    gl.warp_specialize(
        [
            (_multiply_halves, (a_ring, b_ring, work, upper, out, floors, inverses, proven, 0)),
            (_multiply_halves, (a_ring, b_ring, work, lower, out, floors, inverses, proven, 1)),
            (_load, (a_ring, b_ring, work, a, b)),
        ],
        [4, 1],
        [240, 24],
    )


@gluon_jit
def _load(a_ring, b_ring, work, a, b):
    WIDTH: gl.constexpr = b.block_type.shape[1]
    PIECES: gl.constexpr = b_ring[0].shape[0] // b_ring[1].shape[0]
    count = 0
    for tile in range(gl.program_id(0), work[0] * work[1], gl.num_programs(0)):
        row, column = tile // work[1], tile % work[1]
        for block in range(work[2]):
            slot, full = claim(a_ring, count)
            mbarrier.expect(full, 2 * a.block_type.nbytes)
            for half in gl.static_range(2):
                p, r = (2 * row + half) * 64, block * 64
                tma_load(a, [p, r], full, a_ring[0].index(2 * slot + half))
            slot, full = claim(b_ring, count)
            mbarrier.expect(full, PIECES * b.block_type.nbytes)
            for n in gl.static_range(PIECES):
                tma_load(b, [block * 64, (PIECES * column + n) * WIDTH], full, b_ring[0].index(PIECES * slot + n))
            count += 1


@gluon_jit
def _multiply_halves(a_ring, b_ring, work, staging, out, floors, inverses, proven, HALF: gl.constexpr):
    WIDTH: gl.constexpr = b_ring[0].shape[2]
    PIECES: gl.constexpr = b_ring[0].shape[0] // b_ring[1].shape[0]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
    count = 0
    for tile in range(gl.program_id(0), work[0] * work[1], gl.num_programs(0)):
        row, column, blocks = tile // work[1], tile % work[1], work[2]
        q = column * PIECES * WIDTH
        sums = ()
        for _ in gl.static_range(PIECES):
            sums += (gl.zeros([64, WIDTH], gl.float32, SUMS),)
        limit = gl.zeros([64], gl.float32, gl.SliceLayout(1, SUMS))
        in_doubt = gl.full([64], 1, gl.int1, gl.SliceLayout(1, SUMS))
        block, limit = _convert(a_ring, count, limit, HALF, SUMS)
        for _ in range(1, blocks):
            sums = _add_block(sums, block, a_ring, b_ring, count)
            count += 1
            block, next_limit = _convert(a_ring, count, limit, HALF, SUMS)
            grows = next_limit > limit
            if _any(in_doubt | grows):
                if _any(grows):
                    sums = _rescaled(sums, _inverse_scale(limit) * _scale(next_limit))
                in_doubt = (in_doubt | grows) & _below_floor(sums, next_limit, floors + q, blocks)
            limit = next_limit
        sums = _add_block(sums, block, a_ring, b_ring, count)
        count += 1
        fails = _any(in_doubt)
        if fails:
            fails = _any(in_doubt & _below_floor(sums, limit, floors + q, blocks))
        gl.store(proven + 2 * tile + HALF, 1 - fails.to(gl.int8))
        p = (2 * row + HALF) * 64
        for n in gl.static_range(PIECES):
            _store(sums[n], _inverse_scale(limit), inverses, staging, out, p, q + n * WIDTH, 0)
    tma.store_wait(0)


@constexpr_function
def _block_layout():
    """wgmma's layout for its left factor, but with every eight rows interleaved, so that no banks conflict."""
    registers, lanes = [[0, 1], [8, 0], [0, 8], [0, 16], [0, 32]], [[0, 2], [0, 4], [2, 0], [4, 0], [1, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, 64])


@gluon_jit
def _convert(a_ring, count, limit, HALF: gl.constexpr, SUMS: gl.constexpr):
    """The next block of `a` in fp16, and the rows' new limits. A limit leaves room, so that it seldom has to grow."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    buffer = a_ring[0].index(2 * receive(a_ring, count) + HALF)
    block = buffer.load(_block_layout())
    block = block.reshape(8, 4, 2, 64).permute(0, 2, 1, 3).reshape(64, 64)
    block = gl.convert_layout(block, OPERAND, assert_trivial=True)
    largest = gl.convert_layout(gl.max(gl.abs(block), 1), gl.SliceLayout(1, SUMS), assert_trivial=True)
    limit = gl.where(largest > limit, 8 * largest, limit)
    scale = gl.convert_layout(_scale(limit), gl.SliceLayout(1, OPERAND), assert_trivial=True)
    return (block * scale[:, None]).to(gl.float16), limit


@gluon_jit
def _inverse_scale(limit):
    return scales(exponent(limit))[1]


@gluon_jit
def _scale(limit):
    return scales(exponent(limit))[0]


@gluon_jit
def _add_block(sums, block, a_ring, b_ring, count):
    slot, pending, added = receive(b_ring, count), (), ()
    for n in gl.static_range(len(sums)):
        pending += (warpgroup_mma(block, b_ring[0].index(len(sums) * slot + n), sums[n], is_async=True),)
    release(a_ring, count)
    for n in gl.static_range(len(sums)):  # the tensor cores read the block's registers until the wait ends
        added += (warpgroup_mma_wait(0, deps=[pending[n], block])[0],)
    release(b_ring, count)
    return added


@gluon_jit
def _any(flags):
    return gl.max(flags.to(gl.int32), 0) > 0


@gluon_jit
def _rescaled(sums, ratio):
    rescaled = ()
    for n in gl.static_range(len(sums)):
        rescaled += (sums[n] * ratio[:, None],)
    return rescaled


@gluon_jit
def _below_floor(sums, limit, floors, blocks):
    """For each row, whether any of its sums is too small to prove that underflow does no harm, or is NaN."""
    WIDTH: gl.constexpr = sums[0].shape[1]
    terms = 64.0 * (blocks + 2)  # the floors are means over 128 rows, which may reach beyond R
    weight = limit * _scale(limit) * terms
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, sums[0].type.layout))
    least = gl.zeros_like(limit)
    for n in gl.static_range(len(sums)):
        margins = gl.abs(sums[n]) - weight[:, None] * gl.load(floors + n * WIDTH + columns)[None, :]
        least = _least_or_nan(least, gl.reduce(margins, 1, _least_or_nan))
    return ~(least >= 0)


@gluon_jit
def _least_or_nan(x, y):
    return gl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@gluon_jit
def _store(sums, inverse, inverses, staging, out, p, q, BUFFER: gl.constexpr):
    """Undoes the scales, and sends 32 columns at a time through the two staging buffers in turn."""
    WIDTH: gl.constexpr = sums.shape[1]
    if WIDTH > 32:
        left, right = gl.split(sums.reshape(64, 2, WIDTH // 2).permute(0, 2, 1))
        _store(left, inverse, inverses, staging, out, p, q, 0)
        _store(right, inverse, inverses, staging, out, p, q + WIDTH // 2, 1)
    else:
        inverse = gl.convert_layout(inverse, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)
        values = sums * gl.load(inverses + q // 64) * inverse[:, None]
        values = values.reshape(8, 2, 4, 32).permute(0, 2, 1, 3).reshape(64, 32)
        tma.store_wait(1)
        staging.index(BUFFER).store(values)
        fence_async_shared()
        tma_store(out, [p, q], staging.index(BUFFER))
