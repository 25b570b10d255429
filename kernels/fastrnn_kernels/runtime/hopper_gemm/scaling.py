"""The kernels before and after that of scaled.py, which explains the method and the names."""

# mypy: allow-untyped-defs
from __future__ import annotations

from ..._compat.triton import jit, tl
from ...device.matmul import to_tf32


@jit(do_not_specialize=["R"])
def convert(b, copy, floors, inverses, R, Q, r_stride, q_stride, width):
    """Each program converts 128 rows of a group of 64 columns, and raises their `floors`, which start as zeros.

    A group has one scale, from a sample of 16 rows that all its programs read. It leaves room for numbers 128 times as
    large. It stays within 2^60 of 1, so that undoing it cannot overflow or underflow.

    A column's floor, times the number of terms and a row's scaled limit, is what a sum must reach. It is the largest of
    the programs' means, because unlike a sum of floats, that does not depend on their order.
    """
    group, chunk = tl.program_id(0) % tl.cdiv(Q, 64), tl.program_id(0) // tl.cdiv(Q, 64)
    own = group * 64 + tl.arange(0, 64)
    columns, is_inside = b + own[None, :].to(tl.int64) * q_stride, own[None, :] < Q
    rows = chunk * 128 + tl.arange(0, 128)[:, None].to(tl.int64)
    given = tl.load(columns + rows * r_stride, is_inside & (rows < R), 0.0)
    sample = tl.arange(0, 16)[:, None].to(tl.int64) * (R - 1) // 15
    largest = tl.max(tl.abs(tl.load(columns + sample * r_stride, is_inside, 0.0)))
    exponent = tl.where(largest > 0, (largest.to(tl.int32, bitcast=True) >> 23) - 127, 0)
    exponent = tl.minimum(tl.maximum(exponent - 8, -60), 60)
    if chunk == 0:
        tl.store(inverses + group, ((127 + exponent) << 23).to(tl.float32, bitcast=True))
    half = (given * ((127 - exponent) << 23).to(tl.float32, bitcast=True)).to(tl.float16)
    tl.store(copy + rows * width + own[None, :], half, rows < R)

    size = tl.abs(half.to(tl.float32))
    floor = tl.sum(size * 2.0**-28 + tl.where((size <= 2.0**-14) & (given != 0), 2.0**-14, 0.0), 0) / 128
    floor = tl.where(floor < float("inf"), floor, float("inf"))
    tl.atomic_max((floors + own).to(tl.pointer_type(tl.int32)), floor.to(tl.int32, bitcast=True), sem="relaxed")


@jit(do_not_specialize=["P", "R", "tile_columns", "tile_width"])
def redo(
    a, b, out, proven, P, R, Q, tile_columns, tile_width,
    p_stride, r_stride, q_stride, out_stride,
):  # fmt: skip
    """Computes what was not proven in real TF32.

    It works in squares of 64, so that several programs share a tile. A program reads the flags of 256 squares at once.
    """
    halves, groups = 2 * tl.cdiv(P, 128), tl.cdiv(Q, 64)
    squares, step = halves * groups, tl.num_programs(0)
    for first in range(tl.program_id(0), squares, 256 * step):
        own = first + tl.arange(0, 256) * step
        flags = (own // groups // 2 * tile_columns + own % groups * 64 // tile_width) * 2 + own // groups % 2
        left = tl.where(tl.load(proven + flags, own < squares, 1) == 0, own, squares)
        square = tl.min(left)
        while square < squares:
            p = (square // groups * 64 + tl.arange(0, 64)[:, None]).to(tl.int64)
            q = (square % groups * 64 + tl.arange(0, 64)[None, :]).to(tl.int64)
            total = tl.zeros([64, 64], tl.float32)
            for term in range(0, R, 32):
                r = (term + tl.arange(0, 32)).to(tl.int64)
                x = tl.load(a + p * p_stride + r[None, :], (p < P) & (r[None, :] < R), 0.0)
                y = tl.load(b + r[:, None] * r_stride + q * q_stride, (r[:, None] < R) & (q < Q), 0.0)
                total = tl.dot(to_tf32(x, True), to_tf32(y, True), total, input_precision="tf32")
            target, is_inside = out + p * out_stride + q, (p < P) & (q < Q)
            tl.store(target, total, is_inside)
            square = tl.min(tl.where(left > square, left, squares))
