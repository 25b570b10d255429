"""Activations that are accurate to fp32's rounding, and finite for every finite input."""

from .._compat import jit, tl


@jit
def sigmoid(x):
    return 1 / (1 + tl.exp2(x * -1.4426950408889634))  # log2(e)


@jit
def tanh(x):
    """(1 - e) / (1 + e) cancels near zero, so a Padé approximant serves there. Both share the one division."""
    size = tl.abs(x)
    e = tl.exp2(size * -2.8853900817779268)  # exp(-2 |x|)
    square = x * x
    near_zero = size < 0.7  # where the approximant is off by less than 3e-9
    above = tl.where(near_zero, x * (945 + square * (105 + square)), tl.where(x < 0, e - 1, 1 - e))
    below = tl.where(near_zero, 945 + square * (420 + 15 * square), 1 + e)
    return above / below
