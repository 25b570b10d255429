"""The cluster engine's device functions. Each warp has whole rows of a tile, and sends them to mailboxes (mailbox.py).

Forward, a mailbox has the whole operand in 16 bits, as [units / 32, BB, 32]. In TF32 each sender scales its part of a
row by itself, and the inverses of those scales follow, as [sender, BB]. Backward, it has fp32 partial sums, as
[sender, BB, BH].
"""

from __future__ import annotations

from ..._compat.triton import constexpr_function, gl, gluon_jit
from ...device.matmul import join_gates
from ...device.scaling import exponent, scales
from .layouts import (
    across,
    arange_2d,
    blocked,
    down,
    operand_layout,
    partials_layout,
    product_layout,
    store_width,
    to_partials_order,
)
from .mailbox import await_mail, broadcast, mailbox_of, open_mailboxes, read, send, thread_index
from .matmul import arange, to_gates
from .mma import (
    accumulators,
    add_product,
    add_scaled,
    in_registers,
    mma,
    new_sum,
    of_batch_rows,
    store_operand,
    unscaled,
)
from .polling import sum_in_pairs
from .weights import forward_weights


@gluon_jit
def load_weights(matrix, workspace, P: gl.constexpr):
    loaded = forward_weights(matrix, P)
    open_mailboxes(P)
    return loaded


@gluon_jit
def share(loaded, values, workspace, sync_step, is_awaited, P: gl.constexpr):
    mailbox = mailbox_of(sync_step, P)
    if P.config.scales:
        scale, inverse = scales(gl.max(exponent(values), 1))
        _send_operand(mailbox, values * scale[:, None], gl.float16, is_awaited, P)
        _send_scales(mailbox, inverse[:, None], is_awaited, P)
    else:
        _send_operand(mailbox, values, gl.bfloat16 if P.shape.precision == "bf16" else gl.float16, is_awaited, P)
    return values


@gluon_jit
def matmul(loaded, own_values, published, workspace, sync_step, tile, P: gl.constexpr):
    weights, weight_inverses = loaded
    mailbox = mailbox_of(sync_step, P)
    await_mail(mailbox, sync_step, P)
    zero = new_sum(P.slices.weight_rows, P)
    sums = (zero,) * accumulators(P.slices.weight_rows, 1 if P.config.scales else len(weights), P)
    for i in gl.static_range(len(weights)):
        left = in_registers(weights[i][0], i, P)
        right = _read_operand(mailbox, P.slices.starts[i], P.slices.widths[i], left.dtype, P)
        if P.config.scales:
            inverses = _read_scales(mailbox, P.slices.starts[i] // P.shape.BH, P)
            latest = (add_scaled(sums[0], add_product(zero, left, right), inverses),)
        else:
            latest = (add_product(sums[0], left, right),)
        sums = sums[1:] + latest
    product = sums[0]
    for i in gl.static_range(1, len(sums)):
        product += sums[i]
    return to_gates(of_batch_rows(unscaled(product, weight_inverses, P) if P.config.scales else product, P), P)


@gluon_jit
def start_matmul_bwd(loaded, d_gates, workspace, sync_step, tile, P: gl.constexpr):
    weights, operand = loaded
    mailbox = mailbox_of(sync_step, P)
    store_operand(operand, join_gates(d_gates, gl.float32 if P.config.scales else weights[0][0].dtype, tile, P), P)
    for i in gl.static_range(len(weights)):
        _send_partial_sums(mailbox, P.slices.starts[i], to_partials_order(mma(weights, operand, i, i + 1, P), P), P)
    return mailbox


@gluon_jit
def finish_matmul_bwd(mailbox, workspace, sync_step, tile, P: gl.constexpr):
    offsets = _partial_sum_at(tile.rows, arange(P.shape.BH, 1, P), P)
    await_mail(mailbox, sync_step, P)
    terms = ()
    for sender in gl.static_range(P.shape.tiles):
        terms += (read(mailbox, sender * 4 * P.shape.BB * P.shape.BH, offsets, gl.float32, min(4, P.config.run), P),)
    return sum_in_pairs(terms)


@gluon_jit
def _operand_at(rows, units, P: gl.constexpr):
    """Of 32 units, a thread multiplies two in every eight. Those lie together, so that it can load them at once."""
    return (units >> 5) * (64 * P.shape.BB) + rows * 64 + (units >> 1 & 3) * 16 + (units >> 3 & 3) * 4


@gluon_jit
def _partial_sum_at(rows, units, P: gl.constexpr):
    """The exclusive or spreads the four rows that a warp stores at once over the banks."""
    return 4 * (rows * P.shape.BH + (units ^ (rows & 6) * 4))


@gluon_jit
def _send_operand(mailbox, values, dtype: gl.constexpr, is_awaited, P: gl.constexpr):
    """Threads that hold the same word divide the receivers among them."""
    BB: gl.constexpr = P.shape.BB
    BH: gl.constexpr = P.shape.BH
    copy = thread_index() // (32 * BB)
    if P.config.run == 1:
        SWAP: gl.constexpr = "shfl.sync.bfly.b32 $0, $1, 1, 31, -1;"
        other = gl.inline_asm_elementwise(SWAP, "=f,f", [values], gl.float32, False, 1)
        rows, units = arange(BB, 0, P), arange(BH, 1, P)
        low, high = gl.where(units & 1 == 0, values, other), gl.where(units & 1 == 0, other, values)
        copy = 2 * copy + (units & 1)
    else:
        low, high = gl.split(gl.reshape(values, (BB, BH // 2, 2)))
        LAYOUT: gl.constexpr = blocked(32, P.shape.warps, 1, P.config.run // 2)
        low, high = gl.convert_layout(low, LAYOUT), gl.convert_layout(high, LAYOUT)
        rows, units = arange_2d(BB, 0, LAYOUT), 2 * arange_2d(BH // 2, 1, LAYOUT)
    PACK: gl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if dtype == gl.float16 else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    words = gl.inline_asm_elementwise(PACK, "=r,f,f", [low, high], gl.int32, True, 1)
    COPIES: gl.constexpr = max(1, P.shape.warps // BB) * (2 if P.config.run == 1 else 1)
    offsets = _operand_at(rows, gl.program_id(0) * BH + units, P)
    broadcast(mailbox, copy & COPIES - 1, COPIES, offsets, words, is_awaited, P)


@gluon_jit
def _send_scales(mailbox, inverses, is_awaited, P: gl.constexpr):
    """Each lane of a row's warp sends to one receiver."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [P.shape.warps, 1], [1, 0])
    rows, receivers = arange_2d(P.shape.BB, 0, LAYOUT), arange_2d(32, 1, LAYOUT)
    words = gl.convert_layout(inverses.to(gl.int32, bitcast=True), LAYOUT, assert_trivial=True) + 0 * receivers
    offsets = P.slices.scales_start + 4 * (gl.program_id(0) * P.shape.BB + rows) + 0 * receivers
    is_first_copy = thread_index() < 32 * P.shape.BB
    send(
        mailbox, receivers, offsets, words, gl.where(is_awaited & is_first_copy, receivers < P.shape.tiles, False), 1, P
    )


@gluon_jit
def _read_operand(mailbox, START: gl.constexpr, WIDTH: gl.constexpr, dtype: gl.constexpr, P: gl.constexpr):
    LAYOUT: gl.constexpr = _reading_layout(WIDTH, P)
    offsets = _operand_at(arange_2d(P.shape.BB, 1, LAYOUT), arange_2d(WIDTH, 0, LAYOUT), P)
    values = read(mailbox, START * 2 * P.shape.BB, offsets, dtype, 8, P)
    return gl.convert_layout(values, operand_layout(1, P), assert_trivial=True)


@gluon_jit
def _read_scales(mailbox, SENDER: gl.constexpr, P: gl.constexpr):
    rows = gl.arange(0, P.shape.BB, layout=gl.SliceLayout(0, product_layout(P)))
    START: gl.constexpr = P.slices.scales_start + 4 * SENDER * P.shape.BB
    return read(mailbox, START, 4 * rows, gl.float32, min(2, P.shape.BB), P)


@gluon_jit
def _send_partial_sums(mailbox, START: gl.constexpr, part, P: gl.constexpr):
    """The last slice may reach past the units of the last program."""
    LAYOUT: gl.constexpr = partials_layout(part.shape[1], P)
    rows, units = arange_2d(P.shape.BB, 0, LAYOUT), START + arange_2d(part.shape[1], 1, LAYOUT)
    offsets = gl.program_id(0) * (4 * P.shape.BB * P.shape.BH) + _partial_sum_at(rows, units % P.shape.BH, P)
    UNITS: gl.constexpr = P.shape.tiles * P.shape.BH
    mask = units < UNITS if START + part.shape[1] > UNITS else True
    if P.shape.BB < 8:  # several threads hold each sum
        mask = gl.where(2 * (thread_index() & 3) < P.shape.BB, mask, False)
    send(mailbox, units // P.shape.BH, offsets, part, mask, store_width(part.shape[1], P), P)


@constexpr_function
def _reading_layout(width, P):
    """The tensor cores' right operand, [width, BB], with a thread's first eight registers in the same batch row."""
    BB, nowhere = int(P.shape.BB), [[0, 0]]
    registers = [[1, 0], *down(8, width), *across(8, BB)]
    lanes = down(2, 8) + (across(1, BB) + 3 * nowhere)[:3]
    warps = nowhere * (int(P.shape.warps).bit_length() - 1)
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [width, BB])
