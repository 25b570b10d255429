"""Cuts a program's weights for one product into slices, and says which of them stay in registers."""

import bisect
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from ...compiler.backend import Product
from ...sizes import cdiv, next_power_of_2, power_of_2_slices, round_up, slice_starts
from ...spec import Shape, Slices
from ..cooperative import gate_rows
from .mailbox import Mailbox

FP32_PRECISIONS = ("tf32", "fp32")
WARP_ROWS = 16  # each warp multiplies at least this many rows of the weights


class Segment(NamedTuple):
    """Units of an operand that a program polls for at once, and the range of the weights' slices that multiply them."""

    start: int
    width: int
    first: int
    last: int


@dataclass(frozen=True, kw_only=True)
class GluonSlices(Slices):
    BK: int  # the greatest width of a slice
    in_registers: int  # how many of the weights' columns stay in registers
    is_split: bool  # among the warps (see split.py)
    senders: int = 0  # in a backward exchange through the L2 cache, how many of the first tiles send partial sums
    widths: tuple[int, ...]  # the columns are cut into slices whose widths are powers of two
    starts: tuple[int, ...]
    segments: tuple[Segment, ...]
    mailbox: Mailbox | None


def piece_count(precision: str) -> int:
    """How many 16-bit numbers stand for each (see mma.py)."""
    return 2 if precision == "fp32" else 1


def staged_weights(slices: GluonSlices) -> int:
    """How many pass through shared memory at once, on their way to the registers."""
    if slices.is_split:
        return WARP_ROWS * slices.widths[0] * (slices.in_registers > 0)
    return slices.weight_rows * min(slices.BK, slices.in_registers)


def _senders(shape: Shape, product: Product, most_results: int) -> int:
    """A team that owns none of a product's results has only zeros to send, and may leave that out.

    But all teams must send in some other product, or the others could get two steps ahead of them. `most_results` is
    the greatest N of the products that have a gradient.
    """
    needed, most = (round_up(cdiv(N, shape.BH), shape.team) for N in (product.N, most_results))
    return needed if most == shape.tiles else shape.tiles


def row_slices(
    shape: Shape, product: Product, room: int, polling_warps: int, backward: bool, most_results: int
) -> GluonSlices:
    """`room` is the number of 16-bit weights that may stay in registers. `polling_warps` share a row of the operand."""
    granule = WARP_ROWS * shape.warps  # a slice of the gradient needs 16 units a warp
    rows = gate_rows(shape, product)
    rows["weight_rows"], columns = shape.team * rows["weight_rows"], cdiv(product.K, shape.team)
    if shape.tiles > 1:
        BK = 32 * shape.warps if backward or shape.BB > 8 else 64  # backward, 32 units a warp give 16-byte stores
    elif backward:  # the slices cut the sum, which runs over the gates' units
        BK, columns = min(64 // rows["gates_padded"], shape.BH // 4), product.N
    else:
        BK = 32 if rows["weight_rows"] < 4 * granule else 64  # see `accumulators` in mma.py
    K_padded = round_up(columns, min(BK, granule) if backward else 64)
    fitting = room // (piece_count(shape.precision) * rows["weight_rows"]) // granule * granule
    in_registers = min(fitting if shape.tiles > 1 else shape.BH, K_padded)
    widths = power_of_2_slices(0, in_registers, BK) + power_of_2_slices(in_registers, K_padded, BK)
    whole = Segment(0, shape.BH, 0, len(widths))
    segments = _segments(shape, widths, polling_warps) if shape.tiles > 1 else (whole,)
    return GluonSlices(
        **rows,
        mailbox=None,
        K_padded=K_padded,
        BK=BK,
        in_registers=in_registers,
        is_split=False,
        senders=_senders(shape, product, most_results),
        widths=widths,
        starts=slice_starts(widths),
        segments=segments,
    )


def split_slices(shape: Shape, product: Product, room: int) -> GluonSlices:
    """Likewise for split.py. A thread polls from 16 to 256 bytes of a slice.

    In strict fp32, a warp sums at most 64 terms at once, because the tensor cores round towards zero (see mma.py).
    """
    run = 4 if shape.precision in FP32_PRECISIONS else 8
    most = 64 if shape.precision == "fp32" else 512 * run // max(16, shape.BB)
    narrowest, BK = 4 * run * shape.warps, most * shape.warps
    widths = power_of_2_slices(0, round_up(product.K, narrowest), BK)
    rows = gate_rows(shape, product)
    bands, fitting = rows["weight_rows"] // WARP_ROWS, room // (piece_count(shape.precision) * rows["weight_rows"])
    ends = itertools.accumulate((width // bands for width in widths for _ in range(bands)), initial=0)
    return GluonSlices(
        **rows,
        is_split=True,
        mailbox=None,
        K_padded=sum(widths),
        BK=BK,
        in_registers=max(end for end in ends if end <= fitting),
        widths=widths,
        starts=slice_starts(widths),
        segments=(),
    )


def _segments(shape: Shape, widths: tuple[int, ...], warps_per_row: int) -> tuple[Segment, ...]:
    """Beside its weights, a thread has registers for 8 loads of 16 bytes. A program is fastest with 8192 values."""
    loads = 8 * 32 * warps_per_row // cdiv(shape.BB, shape.warps)
    widest = min(loads * (4 if shape.precision in FP32_PRECISIONS else 8), 8192 // shape.BB)
    starts, end, segments = slice_starts(widths), sum(widths), []
    for start in range(0, end, widest):
        first, last = (bisect.bisect_left(starts, unit) for unit in (start, start + widest))
        segments.append(Segment(start, min(widest, next_power_of_2(end - start)), first, last))
    return tuple(segments)
