"""The compiler's back end, which turns a step of the IR into a `Cell` that every engine can run.

`compile_cell` runs the passes in this order:

    builder.py    merges the nodes that compute the same value
    gradient.py   derives the gradient of the step
    saving.py     chooses which values the forward pass saves, and which the backward pass recomputes
    layout.py     gives each loaded or stored value a place in a tensor
    schedule.py   orders the exchanges between programs
    codegen.py    writes the Triton functions

`detach_unused` gives another step to compile, for a backward pass in which some results get no gradient.
"""

from .cell import CELLS_BY_DIGEST, Cell, Slots, compile_cell, unsupported
from .layout import Product, Signature
from .unused import detach_unused

__all__ = ["CELLS_BY_DIGEST", "Cell", "Product", "Signature", "Slots", "compile_cell", "detach_unused", "unsupported"]
