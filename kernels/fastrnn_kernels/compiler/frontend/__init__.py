"""The compiler's front end: from a cell in plain PyTorch to an `ir.Step`, and the torch calls around it.

capture.py   has Dynamo capture a user's cell, and guard what the cell depends on
aten/        records the captured step as a graph of ATen operators, and runs parts of that graph for all steps at once
lowering/    turns the part that has to run step by step into the IR
program.py   puts those passes in order for `scan`
direct.py    does so for the built-in cells, which need neither guards nor calls around the kernels
"""

from .direct import Sources, trace_step
from .refusal import Refusal

__all__ = ["Refusal", "Sources", "trace_step"]
