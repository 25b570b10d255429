"""The powers of two that bring fp32 numbers into the range of fp16. engines/gluon/mma.py says what they are for."""

from __future__ import annotations

from .._compat.triton import jit, tl


@jit
def exponent(x):
    """An fp32 number's exponent bits, left in their place."""
    return x.to(tl.int32, bitcast=True) & 0x7F800000


@jit
def scales(largest):
    """The power of two that brings a number with these exponent bits to between 2^14 and 2^15, and its inverse."""
    inverse = tl.maximum(largest - (14 << 23), 1 << 23)
    return reciprocal(inverse), inverse.to(tl.float32, bitcast=True)


@jit
def reciprocal(power_of_two):
    return ((254 << 23) - power_of_two.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
