"""A persistent engine that is written in Gluon, where layouts are explicit.

It splits the work as device/matmul.py describes, and is faster than the streamed engine for three reasons:

- The weights stay in registers as far as they fit, and in shared memory beyond that (weights.py).
- A product changes layout once, or goes straight to memory (layouts.py).
- Programs poll the data that they need rather than a counter (polling.py).

Warps divide a product by its weight rows (mma.py), or by its terms if it has few rows or many terms (split.py).

A program that owns all units of its head exchanges no operand. On sm_90 the engine is called "hopper", and can also use
wgmma, for more than 8 batch rows. The engine "cluster" is its variant for groups that fit one cluster (cluster.py).
"""

from .cluster import CLUSTER
from .engine import GLUON, HOPPER

__all__ = ["CLUSTER", "GLUON", "HOPPER"]
