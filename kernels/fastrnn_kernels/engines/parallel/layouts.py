"""Which thread holds which element. The kernel is compiled as Gluon, and is plain Triton to the interpreter.

Triton's own choice would spread every scan over the warps, and its pass that coalesces loads takes seconds on a kernel
that has so many.
"""

from __future__ import annotations

from ..._compat.triton import INTERPRETED, constexpr_function, gl, jit, tl
from ..gluon.layouts import arange_2d, blocked

# For steps, each thread has neighbouring columns of one lane. For scans, it has neighbouring lanes of one column, and
# each warp has all lanes. To prefetch, a tile has a row for each step of a chunk, and a column for each sector.
FOR_STEPS, FOR_SCANS, FOR_PREFETCHES, _INTERPRETED = (tl and tl.constexpr(each) for each in (0, 1, 2, INTERPRETED))
SECTOR = tl and tl.constexpr(8)  # columns, of 32 bytes in fp32


@constexpr_function
def _layout(purpose, S):
    lanes, columns, warps = int(S.shape.BB), int(S.shape.BH), int(S.shape.warps)
    run = lanes * columns // (32 * warps)
    if purpose == FOR_SCANS.value:
        return gl.BlockedLayout([run, 1], [lanes // run, columns // warps], [1, warps], [1, 0])
    if purpose == FOR_STEPS.value:
        return blocked(columns // run, warps, 1, run)
    return blocked(columns // SECTOR.value, warps, 1)


@jit
def arange(N: tl.constexpr, DIM: tl.constexpr, PURPOSE: tl.constexpr, S: tl.constexpr):
    if _INTERPRETED:
        return tl.expand_dims(tl.arange(0, N), 1 - DIM)
    else:
        return arange_2d(N, DIM, _layout(PURPOSE, S))


@jit
def for_scans(values, S: tl.constexpr):
    if _INTERPRETED:
        return values
    else:
        return [gl.convert_layout(value, _layout(FOR_SCANS, S)) for value in values]
