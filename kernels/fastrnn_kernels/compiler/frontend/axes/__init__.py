"""Lowers a recurrence on tensors of any rank to the IR with axes.

primitives.py    says how to write an ATen operator as views, pointwise operators, sums and maxima
linalg.py        says so for small linear systems
integers.py      has the pointwise operators on integers
rewrite.py       does that to a step
unification.py   finds the axes, so that no reshape is left
lower.py         makes the IR
"""

from .lower import Load, Product, StepWithAxes, lower
from .rewrite import has_rule

__all__ = ["Load", "Product", "StepWithAxes", "has_rule", "lower"]
