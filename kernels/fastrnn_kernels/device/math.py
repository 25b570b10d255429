"""The pointwise functions that Triton lacks, or has with another meaning than torch's.

`sigmoid` and `tanh` are accurate to a few roundings of fp32. `short_tanh` says how far it is off, and the others are
exact. All treat NaN and infinity as torch does. A generated cell takes the remaining functions from libdevice, as
torch's own kernels do.
"""

from __future__ import annotations

from .._compat.triton import INTERPRETED, jit, tl
from .._compat.triton import libdevice as libdevice

_INTERPRETED = tl and tl.constexpr(INTERPRETED)


@jit
def column(number: tl.constexpr, tile):
    """The number as a [BB, 1] tensor."""
    return (0 * tile.rows + 1).to(tl.float32) * tl.cast(number, tl.float32)


@jit
def add(a, b):
    return a + b if _INTERPRETED else _rounded("add.rn.f32 $0, $1, $2;", a, b)


@jit
def sub(a, b):
    return a - b if _INTERPRETED else _rounded("sub.rn.f32 $0, $1, $2;", a, b)


@jit
def mul(a, b):
    return a * b if _INTERPRETED else _rounded("mul.rn.f32 $0, $1, $2;", a, b)


@jit
def _rounded(PTX: tl.constexpr, a, b):
    """An instruction that names its rounding is never contracted to an FMA, in which a * b - a * b is not zero."""
    return tl.inline_asm_elementwise(PTX, "=f,f,f", [a, b], tl.float32, is_pure=True, pack=1)


@jit
def sigmoid(x):
    """Dividing by a quarter of the sum keeps the results below 2^-126."""
    return 0.25 * _reciprocal(0.25 + 0.25 * tl.exp2(x * -1.4426950408889634))  # log2(e)


@jit
def flushed_sigmoid(x):
    """It is zero below 2^-126, which saves an instruction."""
    return _reciprocal(1 + tl.exp2(x * -1.4426950408889634))


@jit
def tanh(x):
    """(1 - e) / (1 + e) cancels near zero, so a Padé approximant serves there. Both share the one division."""
    size = tl.abs(x)
    e = tl.exp2(size * -2.8853900817779268)  # exp(-2 |x|)
    square = x * x
    near_zero = size < 0.7  # where the approximant is off by less than 3e-9
    above = tl.where(near_zero, x * (945 + square * (105 + square)), tl.where(x < 0, e - 1, 1 - e))
    below = tl.where(near_zero, 945 + square * (420 + 15 * square), 1 + e)
    return above * _reciprocal(below)


@jit
def short_tanh(x):
    """For 16-bit cells, in half of the instructions. Where its two cases meet, it is off by 3e-5 of its value."""
    return tl.where(tl.abs(x) < 2**-7, x, 1 - 2 * _reciprocal(1 + tl.exp2(x * 2.8853900817779268)))


@jit
def _reciprocal(x):
    """For an x of at least 1/4. A division takes five more instructions, to keep results below 2^-126."""
    if _INTERPRETED:
        return 1 / x
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@jit
def pow(base, exponent):
    """2 ^ (exponent * log2 |base|) in fp64, to within 1e-8 before it is rounded.

    libdevice's is off by 30 roundings in fp32, where torch's is off by one, and is several times slower in fp64.
    """
    size = tl.abs(base)
    logarithm = tl.where(size == 0, -float("inf"), tl.where(size < float("inf"), _log2(size), size))
    power = _exp2(exponent.to(tl.float64) * logarithm).to(tl.float32)
    is_whole = tl.floor(exponent) == exponent
    is_odd = is_whole & (tl.floor(exponent * 0.5) * 2 != exponent)
    is_undefined = (base < 0) & (size < float("inf")) & (is_whole == 0)
    sign = tl.where(is_odd & (base.to(tl.int32, bitcast=True) < 0), -1.0, tl.where(is_undefined, float("nan"), 1.0))
    return sign * tl.where((exponent == 0) | (base == 1) | ((size == 1) & is_whole), 1.0, power)


@jit
def _log2(x):
    """In fp64, for a positive x = 2^n m with m near 1: the series of 2 atanh((m - 1) / (m + 1))."""
    bits = x.to(tl.float64).to(tl.int64, bitcast=True)
    n = (bits - 0x3FE6A09E667F3BCD) >> 52  # the bits of the square root of 1/2
    m = (bits - (n << 52)).to(tl.float64, bitcast=True)
    guess = _reciprocal((m + 1).to(tl.float32)).to(tl.float64)
    s = (m - 1) * guess * (2 - (m + 1) * guess)
    z = s * s
    series = 1 + z * (1 / 3 + z * (1 / 5 + z * (1 / 7 + z * (1 / 9 + z * (1 / 11 + z * (1 / 13))))))
    return n.to(tl.int32).to(tl.float64) + s * 2.8853900817779268 * series  # 2 / ln(2)


@jit
def _exp2(x):
    """In fp64, for a result that is rounded to fp32. Adding 1.5 * 2^52 puts the nearest integer in the low bits."""
    x = tl.where(x < -200, -200, tl.where(x > 200, 200, x))
    shifted = x + 6755399441055744.0
    r = (x - (shifted - 6755399441055744.0)) * 0.6931471805599453  # ln(2)
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))))
    return series * ((shifted.to(tl.int64, bitcast=True) + 1023) << 52).to(tl.float64, bitcast=True)


@jit
def relu(x):
    return tl.where(x < 0, 0.0, x)


@jit
def maximum(a, b):
    """Unlike `tl.maximum`, it is NaN if either argument is."""
    return tl.where((a > b) | (a != a), a, b)


@jit
def minimum(a, b):
    return tl.where((a < b) | (a != a), a, b)


@jit
def sign(x):
    return (x > 0).to(tl.float32) - (x < 0).to(tl.float32)
