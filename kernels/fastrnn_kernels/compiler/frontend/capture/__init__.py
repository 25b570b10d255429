"""Has Dynamo capture one step of a cell. Importing this package imports Dynamo, which takes seconds."""

from .... import _compat
from .eager import capture
from .markers import StepModule, cut, trace_step_in_graph

MISSING = _compat.dynamo.capture_missing()
if not MISSING:
    _compat.dynamo.mend_tracing()

__all__ = ["MISSING", "StepModule", "capture", "cut", "trace_step_in_graph"]
