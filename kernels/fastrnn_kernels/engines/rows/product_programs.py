"""The programs that multiply the rows' operands by large weights. They know nothing else of the step.

A product is result[N] = weight[N, K] @ operand[K]. Each program keeps one tile [BN, BK] of one weight in its registers
for the whole launch. At each step, and for each product with that weight, it takes the rows in blocks of eight: it
waits for their operands, multiplies, and posts their partial results (exchange.py). So one block can be at this weight
while the next is still at the one before.

A tile has *parts* of up to 256 columns. Each warp has an eighth of each part, and polls just the numbers that its
threads give to the tensor cores. fp32 numbers become scaled fp16 pieces, as in engines/gluon/mma.py. The tensor cores
round their sums towards zero. Over 64 columns that made a step's error 1.7 times torch's, so they sum at most 32, and
ordinary additions join those sums, in a fixed order.

The pieces keep all bits only of numbers within 2^-28 of the largest. So each warp scales each row of its weights, and
then each column, by a power of two. The operand takes the columns' factors, and the result those of the rows.
"""

from __future__ import annotations

from ..._compat.triton import jit, tl
from ...device.scaling import exponent, scales
from . import exchange

BLOCK_ROWS = 8

_ROWS, _WARPS = tl and tl.constexpr(BLOCK_ROWS), tl and tl.constexpr(exchange.WARPS)
_MAX_PART = tl and tl.constexpr(256)
_EXPONENT = tl and tl.constexpr(0x7F800000)


@jit
def run(
    weights,
    mail,
    T,
    B: tl.constexpr,
    MAILBOX: tl.constexpr,
    BK: tl.constexpr,
    BN: tl.constexpr,
    PIECES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):
    """Serves B rows, whose mailboxes have MAILBOX words, for T steps. PIECES is 0 for weights of 16 bits.

    Each of the `weights` is its first program, its pointer, K, N, its products in a step, and the first one's place in
    a mailbox. A product has its operand there, and then its partial results, all padded to whole tiles.
    """
    first_program, weight, K, N = _own(weights, 0), _own(weights, 1), _own(weights, 2), _own(weights, 3)
    tile, products, mail = tl.program_id(0) - first_program, _own(weights, 4), mail + _own(weights, 5)
    splits, column_tiles = (K + BK - 1) // BK, (N + BN - 1) // BN
    split, first_column = tile // column_tiles, tile % column_tiles * BN
    WIDTH: tl.constexpr = min(BK, _MAX_PART)
    parts, operand_factors, result_factor = _load_tile(
        weight, K, N, split * BK, first_column, BK // WIDTH, WIDTH, BN, PIECES, TRANSPOSED
    )
    # [WIDTH / 64, warps, rows, 4] pairs of words, whose default layout is that of the tensor cores' operand.
    operand_at = 8 * tl.arange(0, WIDTH // 8 // _WARPS)[:, None, None, None] + 2 * tl.arange(0, 4)[None, None, None, :]
    operand_at += split * BK + tl.arange(0, _WARPS)[None, :, None, None] * (WIDTH // _WARPS)
    result_rows, result_columns = tl.arange(0, _ROWS * BN) // BN, tl.arange(0, _ROWS * BN) % BN
    result_at = splits * BK + split * column_tiles * BN + first_column + result_columns

    tag, product, first_row = 1, 0, 0
    while tag <= T:  # in a `for` loop, Triton would load the tile from shared memory for each block
        place = mail + product * splits * (BK + column_tiles * BN)
        rows = tl.minimum(first_row + tl.arange(0, _ROWS), B - 1)[None, None, :, None]
        words = exchange.poll(place + rows * MAILBOX + operand_at, tag, 2, BK // WIDTH, WIDTH)
        result = _sum_of_warps(_product(parts, operand_factors, result_factor, words, PIECES))
        exchange.post(place + (first_row + result_rows) * MAILBOX + result_at, result, first_row + result_rows < B, tag)
        first_row += _ROWS
        if first_row >= B:
            product, first_row = product + 1, 0
        if product == products:
            tag, product = tag + 1, 0


@jit
def _own(weights, FIELD: tl.constexpr):
    """Choosing the weight at run time lets several share one compiled loop."""
    chosen = weights[0][FIELD]
    for n in tl.static_range(1, len(weights)):
        chosen = tl.where(tl.program_id(0) >= weights[n][0], weights[n][FIELD], chosen)
    return chosen


@jit
def _load_tile(
    weight,
    K,
    N,
    first_k,
    first_n,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BN: tl.constexpr,
    PIECES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):
    """Each part's pieces, [warps, BN, WIDTH / warps] each, and the factors that undo their scaling: one for each word
    of the operand, and one for each result."""
    k = first_k + tl.arange(0, _WARPS)[:, None, None] * (WIDTH // _WARPS) + tl.arange(0, WIDTH // _WARPS)[None, None, :]
    n, parts, operand_factors = first_n + tl.arange(0, BN)[None, :, None], (), ()
    if PIECES == 0:
        for part in tl.static_range(PARTS):
            parts += ((_load(weight, part * WIDTH + k, n, K, N, TRANSPOSED),),)
        return parts, (1.0,), 1.0
    else:
        of_rows, of_columns = _largest_exponents(weight, k, first_n, K, N, PARTS, WIDTH, BN, TRANSPOSED)
        row_scale, result_factor = scales(of_rows)
        for part in tl.static_range(PARTS):
            column_scale, factor = scales(of_columns[part])
            scaled = _load(weight, part * WIDTH + k, n, K, N, TRANSPOSED) * row_scale * column_scale[:, None, :]
            parts += (_to_pieces(scaled, PIECES),)
            even, odd = tl.split(tl.permute(tl.reshape(factor, (_WARPS, WIDTH // 8 // _WARPS, 4, 2)), (1, 0, 2, 3)))
            operand_factors += (even[:, :, None, :], odd[:, :, None, :])
        return parts, operand_factors, result_factor


@jit
def _largest_exponents(
    weight, k, first_n, K, N, PARTS: tl.constexpr, WIDTH: tl.constexpr, BN: tl.constexpr, TRANSPOSED: tl.constexpr
):
    """Those of each warp's rows [warps, BN, 1], and those of each part's columns once the rows are scaled.

    It takes 16 rows at a time, so that the tile need not fit in the registers in fp32.
    """
    of_rows = tl.zeros((_WARPS, BN // 16, 16), tl.int32)
    of_columns = (tl.zeros((_WARPS, WIDTH // _WARPS), tl.int32),) * PARTS
    for group in range(BN // 16):
        n = first_n + 16 * group + tl.arange(0, 16)[None, :, None]
        loaded, largest = (), tl.zeros((_WARPS, 16), tl.int32)
        for part in tl.static_range(PARTS):
            some = _load(weight, k + part * WIDTH, n, K, N, TRANSPOSED)
            loaded += (tl.where(exponent(some) == _EXPONENT, 0.0, some),)
            largest = tl.maximum(largest, tl.max(exponent(loaded[part]), 2))
        of_rows = tl.where(tl.arange(0, BN // 16)[None, :, None] == group, largest[:, None, :], of_rows)
        scale, so_far = scales(largest)[0][:, :, None], ()
        for part in tl.static_range(PARTS):
            so_far += (tl.maximum(of_columns[part], tl.max(exponent(loaded[part] * scale), 1)),)
        of_columns = so_far
    return tl.reshape(of_rows, (_WARPS, BN, 1)), of_columns


@jit
def _load(weight, k, n, K, N, TRANSPOSED: tl.constexpr):
    return tl.load(weight + (k * N + n if TRANSPOSED else n * K + k), (k < K) & (n < N), 0.0)


@jit
def _product(parts, operand_factors, result_factor, words, PIECES: tl.constexpr):
    """Each warp's sums, [warps, BN, rows]. `words` has the even and the odd ones of each part."""
    zero = tl.zeros((_WARPS, parts[0][0].shape[1], _ROWS), tl.float32)
    large, small = zero, zero
    if PIECES == 0:
        for n in tl.static_range(len(parts)):
            even, odd = words[2 * n].to(parts[n][0].dtype), words[2 * n + 1].to(parts[n][0].dtype)
            large = tl.dot(parts[n][0], _as_operand(even, odd), large)
        return large
    else:
        terms, largest = (), 0
        for n in tl.static_range(len(words)):
            terms += (words[n] * operand_factors[n],)
            largest = tl.maximum(largest, exponent(terms[n]))
        scale, inverse = scales(tl.max(tl.max(largest, 0), 2))
        for n in tl.static_range(len(parts)):
            evens = _to_pieces(terms[2 * n] * scale[None, :, :, None], PIECES)
            odds = _to_pieces(terms[2 * n + 1] * scale[None, :, :, None], PIECES)
            high = _as_operand(evens[0], odds[0])
            if PIECES == 1:
                large = tl.dot(parts[n][0], high, large)
            else:
                # Triton would turn a plain addition into the dot's accumulator.
                large = tl.dot(parts[n][0], high) if n == 0 else tl.fma(tl.dot(parts[n][0], high), 1.0, large)
                small = tl.dot(parts[n][1], high, tl.dot(parts[n][0], _as_operand(evens[1], odds[1]), small))
        if PIECES == 2:  # The low piece of an infinity is NaN.
            large = tl.where(tl.abs(large) < float("inf"), large + small * (1 / 2048), large)
        return large * result_factor * inverse[:, None, :]


@jit
def _as_operand(even, odd):
    """[warps, WIDTH / warps, rows] from the polled pairs. No number leaves its thread."""
    return tl.reshape(tl.permute(tl.join(even, odd), (1, 0, 3, 4, 2)), (_WARPS, 8 * even.shape[0], _ROWS))


@jit
def _sum_of_warps(sums):
    """[rows * BN] from [warps, BN, rows]. It passes once through shared memory, where `tl.sum` also shuffles."""
    total = tl.reshape(tl.permute(sums, (2, 1, 0)), (_ROWS * sums.shape[1], 2, 2, 2))
    for _ in tl.static_range(3):
        even, odd = tl.split(total)
        total = even + odd
    return total


@jit
def _to_pieces(x, PIECES: tl.constexpr):
    high = x.to(tl.float16)
    if PIECES == 1:
        return (high,)
    else:
        return high, ((x - high.to(tl.float32)) * 2048.0).to(tl.float16)
