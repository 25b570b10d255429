"""The rows engine, `triton-rows`, for a step on small tensors of any rank.

A program owns a row of the batch, or a slice of it that nothing reduces across, for all steps. It keeps its states and
the parameters in registers, and waits for no other program.

passes.py    derives the gradient, and chooses what to save
tiling.py    chooses what a program owns, and estimates the time
memory.py    says where each value lies that a kernel loads or stores
source.py    writes a tile's loads, stores and operators in Triton
kernels.py   writes the two kernels
launching.py compiles and launches them
finishing.py adds up the gradients that the backward kernel leaves in parts
engine.py    runs a recurrence's two passes
"""

from .engine import RowsEngine, estimate

__all__ = ["RowsEngine", "estimate"]
