"""The persistent engine for Hopper (sm_90), written in Gluon, where layouts are explicit.

It splits the work as device/matmul.py describes, and is faster than the persistent engine for three reasons:

- The weights stay in registers as far as they fit, and in shared memory beyond that (mma.py).
- A product changes layout once, or goes straight to memory (layouts.py).
- Programs poll the data that they need rather than a counter (polling.py).

A program that owns all units of its head exchanges no operand.
"""

from .engine import HOPPER

__all__ = ["HOPPER"]
