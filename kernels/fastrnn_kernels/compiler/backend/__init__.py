"""The compiler's back end, which turns a step of the IR into a `Cell` that every engine can run.

`compile_cell` runs the passes in this order:

    builder.py    merges the nodes that compute the same value
    gradient.py   derives the gradient of the step
    saving.py     chooses which values the forward pass saves, and which the backward pass recomputes
    layout.py     gives each loaded or stored value a place in a tensor
    schedule.py   orders the exchanges between programs
    affine.py     finds the linear part of a step that is affine in its states
    codegen.py    writes the Triton functions
"""

from .cell import Cell, Slots, compile_cell, supports
from .layout import Product, Signature

__all__ = ["Cell", "Product", "Signature", "Slots", "compile_cell", "supports"]
