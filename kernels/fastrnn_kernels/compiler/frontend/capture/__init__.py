"""Has Dynamo capture one step of a cell. Importing this package imports Dynamo, which takes seconds."""

from .... import _compat
from .check import check
from .eager import capture, finder
from .first_steps import count_unlike_steps
from .markers import StepModule, cut, trace_step_in_graph
from .rehearsal import rehearsed

MISSING = _compat.dynamo.capture_missing()

__all__ = [
    "MISSING",
    "StepModule",
    "capture",
    "check",
    "count_unlike_steps",
    "cut",
    "finder",
    "rehearsed",
    "trace_step_in_graph",
]
