"""The pointwise functions that Triton lacks, or has with another meaning than torch's.

All are accurate to a few roundings of fp32, and treat NaN and infinity as torch does. They do not call libdevice, which
Triton's interpreter cannot run.
"""

from __future__ import annotations

from .._compat.triton import INTERPRETED, jit, tl

_INTERPRETED = tl and tl.constexpr(INTERPRETED)


@jit
def column(number: tl.constexpr, tile):
    """The number as a [BB, 1] tensor."""
    return (0 * tile.rows + 1).to(tl.float32) * tl.cast(number, tl.float32)


@jit
def sigmoid(x):
    return _reciprocal(1 + tl.exp2(x * -1.4426950408889634))  # log2(e)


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
def _reciprocal(x):
    """For an x of at least 1. A division takes five more instructions, to keep results below 2^-126."""
    if _INTERPRETED:
        return 1 / x
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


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


@jit
def round(x):
    """Ties go to the even number. From 2^23 on, an fp32 has no fraction, so adding that much rounds it away."""
    size = tl.abs(x)
    whole = tl.where(size < 8388608.0, (size + 8388608.0) - 8388608.0, size)
    return tl.where(x < 0, whole * -1.0, whole)


@jit
def log1p(x):
    """Kahan's correction for the rounding of 1 + x."""
    rounded = 1 + x
    kept = rounded - 1
    return tl.where(kept == 0, x, tl.log(rounded) * tl.where(tl.abs(x) < 1, x / kept, 1.0))


@jit
def expm1(x):
    """exp(x) - 1 cancels near zero, so its Taylor series serves there."""
    tail = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * (1 / 40320))))
    return tl.where(tl.abs(x) < 0.5, x + x * x * (1 / 2 + x * (1 / 6 + x * tail)), tl.exp(x) - 1)


@jit
def atan(x):
    """Halves the angle twice, which brings its tangent below 0.2, where the Taylor series converges fast."""
    is_steep = tl.abs(x) > 1
    z = tl.where(is_steep, 1 / x, x)
    z = z / (1 + tl.sqrt(1 + z * z))
    z = z / (1 + tl.sqrt(1 + z * z))
    square = z * z
    angle = 4 * z * (1 - square * (1 / 3 - square * (1 / 5 - square * (1 / 7 - square * (1 / 9)))))
    return tl.where(is_steep, sign(x) * 1.5707963267948966 - angle, angle)


@jit
def pow(base, exponent):
    """A finite negative base needs a whole exponent."""
    size = tl.abs(base)
    power = tl.where(size == 1, 1.0, tl.exp2(exponent * tl.log2(size)))
    is_whole = tl.floor(exponent) == exponent
    is_odd = is_whole & (tl.floor(exponent * 0.5) != exponent * 0.5)
    of_negative = tl.where(is_odd, power * -1.0, tl.where(is_whole | (size == float("inf")), power, float("nan")))
    return tl.where(exponent == 0, 1.0, tl.where(base < 0, of_negative, power))
