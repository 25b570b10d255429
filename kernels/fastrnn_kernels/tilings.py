"""The ways in which each engine can share out a recurrence, what a step then takes, and the memory that it needs.

Times are microseconds for one step of one pass. The formulas are fitted to an H100, and rank tilings on any GPU. Pairs
in comments are forward + backward, for an LSTM in fp16 unless they say otherwise.
"""

import functools
from collections.abc import Iterator

from .engines.persistent import PERSISTENT
from .engines.spec import GRAIN, Recurrence, Spec, Tiling, cdiv, power_of_two
from .engines.streamed import STREAMED
from .gpu import Gpu

KB = 1024
REGISTER_WEIGHTS = 64 * KB  # 16-bit weights in half of a multiprocessor's registers

Candidates = Iterator[tuple[Tiling, float]]  # each with the time of its step


def hopper_tilings(recurrence: Recurrence, gpu: Gpu, backward: bool) -> Candidates:
    if gpu.capability != 90 or recurrence.precision == "fp32" or gluon_missing():
        return
    from .engines.hopper import HOPPER

    lanes, H = recurrence.lanes, recurrence.H
    # One program for all of H needs no exchange: 0.7 + 0.6 against 0.8 + 0.7 at H 128, and with norms 1.7 + 1.6
    # against 3.4 + 3.4.
    whole = max(64, power_of_two(H))
    if lanes * whole * whole <= REGISTER_WEIGHTS:
        warps, BK = min(8, whole // 16), 64 // lanes if backward else 64
        for BB in 1, 2, 4, 8:
            tiling = Tiling(engine=HOPPER, BB=BB, BH=whole, warps=warps, BK=BK, in_registers=whole)
            yield tiling, _time_alone(recurrence, tiling)
    shapes = [(rows, BB) for rows in (64, 128) for BB in (1, 2, 4, 8)] + [(128, 16), (128, 32)]
    for rows, BB in shapes + [(256, 8)] * (lanes > 1):
        # A thread keeps its share of BB * H values in registers while it waits. At H 512, 32 rows take 2.8 + 6.6,
        # where two waves of 16 take 3.7 + 5.3.
        if BB * H <= (8 if BB == 32 and backward else 20) * KB and H > rows // lanes:
            warps, in_registers = min(8, rows // 16), min(512, REGISTER_WEIGHTS // rows)
            BK = 32 * warps if backward or BB > 8 else 64  # backward, 32 units a warp make stores of 16 bytes
            tiling = Tiling(engine=HOPPER, BB=BB, BH=rows // lanes, warps=warps, BK=BK, in_registers=in_registers)
            yield tiling, _time_together(recurrence, tiling, backward)


def _time_alone(recurrence: Recurrence, tiling: Tiling) -> float:
    """At H 128, with 1, 2, 4 and 8 batch rows, a step took 0.7, 0.7, 1.1 and 1.7. An Elman cell of H 36 took 0.3."""
    weights = recurrence.lanes * tiling.BH**2 / REGISTER_WEIGHTS
    extras = 0.25 * (recurrence.precision == "tf32") + 0.5 * (recurrence.norms_q + recurrence.norms_c)
    return 0.3 * weights + 0.33 * _cells_a_thread(recurrence, tiling) + 0.01 * tiling.BB + extras


def _time_together(recurrence: Recurrence, tiling: Tiling, backward: bool) -> float:
    """Least squares over 240 launches from H 128 to 2048, which it misses by a tenth on average. Among them:

    | H    | 64 rows x 4 | 128 x 2   | 128 x 8   | 128 x 16  |
    | 200  | 0.9 + 1.0   | 1.0 + 1.0 | 1.1 + 1.2 | 1.6 + 1.8 |
    | 512  | 1.1 + 1.6   | 1.2 + 1.3 | 1.5 + 1.9 | 1.8 + 2.6 |
    | 1024 | 1.8 + 2.7   | 2.2 + 2.4 | 2.5 + 3.2 | 3.2 + 5.2 |
    """
    H, rows, tf32 = recurrence.H, recurrence.lanes * tiling.BH, recurrence.precision == "tf32"
    weights, shared = (rows * columns / REGISTER_WEIGHTS for columns in (H, max(0, H - tiling.in_registers)))
    exchanged, cells = tiling.BB * H / 4096, _cells_a_thread(recurrence, tiling)
    norms = 1.3 * (recurrence.norms_q + recurrence.norms_c)
    if backward:
        senders = cdiv(H, tiling.BH)
        return (
            0.15 + 0.41 * weights + 0.31 * shared + 0.62 * exchanged + 0.43 * cells + senders / 70 + 0.23 * tf32 + norms
        )
    return 0.49 + 0.38 * weights + 0.48 * shared + 0.33 * exchanged + 0.32 * cells + H / 1280 * tf32 + norms


def _cells_a_thread(recurrence: Recurrence, tiling: Tiling) -> float:
    """A cell with one gate counts a quarter."""
    return max(1, tiling.BB * tiling.BH * recurrence.lanes / (4 * 32 * tiling.warps))


def persistent_tilings(recurrence: Recurrence, gpu: Gpu, backward: bool) -> Candidates:
    row_bytes = recurrence.H * recurrence.element_size
    # These are the times at H 512. About half of each is the meeting, which does not grow with H.
    for rows, BB, times in (64, 16, (2.5, 3.9)), (128, 16, (3.1, 4.4)), (128, 32, (4.3, 6.7)):
        # Four warps are faster forward (2.2 against 2.5), unless the h that they gather spills their registers.
        few = rows == 64 and not backward and row_bytes <= KB
        tiling = Tiling(engine=PERSISTENT, BB=BB, BH=rows // recurrence.lanes, warps=4 if few else 8)
        yield tiling, times[backward] * (1 + row_bytes / KB) / 2


def streamed_tilings(recurrence: Recurrence, gpu: Gpu, backward: bool) -> Candidates:
    # An H100's cache is two halves of 25 MiB, each of which keeps its own copy of what it reads.
    if recurrence.weight_bytes > 0.4 * gpu.l2_bytes:
        return
    H, size = recurrence.H, recurrence.element_size
    # At H 1024 in tf32, 64 rows x 32 took 8.8 + 19.7, and 128 x 16 took 12.7 + 16.0.
    for rows, BB in (64, 16), (64, 32), (128, 16), (128, 32):
        streamed = rows * H * size / KB
        time = 1 + streamed / 55 + BB * H / 2400 if backward else 3 + streamed / 45 + BB / 100
        for slice_bytes in 256, 128:  # the first, if it fits: 5.5 + 10.8 against 5.9 + 15.7 at H 1536
            BK = slice_bytes // size
            yield Tiling(engine=STREAMED, BB=BB, BH=rows // recurrence.lanes, warps=rows // 16, BK=BK), time


def stepwise_time(recurrence: Recurrence, B: int, gpu: Gpu) -> float:
    """Of both passes of a step, for one direction, when cuBLAS makes each product: in cuDNN, or the stepwise engine.

    cuDNN took 15, 18, 26 and 39 in bf16 at B x H of 64 x 512, 64 x 1024, 256 x 1024 and 128 x 2048; in tf32, 29, 43, 62
    and 106. Sizes off cuBLAS's grain are as slow as tf32. It overlaps the launches of two directions in part.
    """
    work = B * recurrence.cell.gates * recurrence.H**2 / gpu.multiprocessors / 1e6
    launches, pace = (15, 1.4) if recurrence.element_size == 2 and not recurrence.H % GRAIN else (28, 4.6)
    # With many rows of few units, memory sets the pace: the gates cross it some ten times, at an H100's 3 TB/s.
    traffic = 10 * B * recurrence.width * recurrence.element_size / 3e6
    return launches * (1 if recurrence.directions == 1 else 0.75) + max(pace * work, traffic)


def shared_bytes(S: Spec, backward: bool) -> int:
    """An upper bound on what the compiled kernel asks for. The tests hold it against the compiler's figure."""
    rows = S.lanes * S.BH
    converted = S.BB * rows * 4  # a tile of products on its way between layouts
    if S.engine.polls:
        staged = S.BB * (rows if backward else S.pieces[0].width)
        steady = (rows * (S.depth - S.in_registers) + staged) * 2 + converted + 2 * KB
        return max(steady, rows * S.BK * 2)  # a slice for the registers passes through shared memory first
    size = 2 if S.precision in ("fp16", "bf16") else 4
    operand = S.BB * (rows if backward else S.BK or S.depth)
    parts = 2 if S.precision == "fp32" else 1  # strict fp32 multiplies each operand as two TF32 numbers
    if S.BK:
        return (rows * S.BK + operand) * size * (S.stages + parts - 1) + converted + 8 * KB
    weights, operand = rows * S.depth * size * parts, operand * size * parts
    if backward:  # the operand is still needed while a slice's part of dh changes layout, unless that is the last
        return weights + operand * (len(S.widths) > 1) + max(operand, S.BB * S.widths[0] * 4 * parts) + KB
    return weights + max(operand, converted) + KB


@functools.cache
def gluon_missing() -> str:
    """Gluon is experimental, so a Triton may lack what the Hopper engine imports."""
    try:
        from .engines import hopper  # noqa: F401
    except ImportError as error:
        return f"the faster Hopper engine needs Gluon, which this Triton cannot import ({error})"
    return ""
