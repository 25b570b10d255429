"""The rows engine, `triton-rows`, for a step on small tensors of any rank.

A program owns a row of the batch, or a slice of it that nothing reduces across, for all steps. It keeps its states and
the parameters in registers. It waits for no other program, unless a matrix is too large for it.

passes.py    derives the gradient, and chooses what to save
tiling.py    chooses what a program owns
work.py      estimates the time
memory.py    says where each value lies that a kernel loads or stores
source.py    writes a tile's loads, stores and operators in Triton
kernels.py   writes the two kernels
launching.py compiles and launches them
finishing.py adds up the gradients that the backward kernel leaves in parts
engine.py    runs a recurrence's two passes

A large matrix gets *product programs* in the same launch, with which the *row programs* exchange:

large_products.py    orders a pass's products, and estimates their time
weight_tiles.py      shares out the multiprocessors among the matrices
exchange_source.py   writes the sends, the receives and the product programs' branches
exchange.py          passes numbers between programs
product_programs.py  multiplies
"""

from .engine import RowsEngine, estimate

__all__ = ["RowsEngine", "estimate"]
