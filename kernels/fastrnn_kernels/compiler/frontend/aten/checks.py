"""`solve`, `inv` and `cholesky` raise if their `info` says so. A scan reads it after its last step."""

from torch import Tensor

from .... import _compat
from . import graph
from .graph import Graph, Kind, Value


def with_checks_as_outputs(step: Graph) -> Graph:
    """With lengths, an output must start with the batch."""
    batch = next((value.shape[:1] for value in (*step.states, *step.inputs)), ())

    def for_each_row(info: Value) -> Value:
        has_rows = info.kind != Kind.FIXED and info.shape[:1] == batch
        return info if has_rows else graph.expand(info, (*batch, *info.shape))

    return step._replace(outputs=[*step.outputs, *(for_each_row(info) for info, _ in step.checks)])


def checked(outputs: list[Tensor], step: Graph) -> list[Tensor]:
    """The outputs that are the cell's own. It raises torch's error, which counts the matrices of all steps."""
    own = len(outputs) - len(step.checks)
    for info, (_, name) in zip(outputs[own:], step.checks, strict=True):
        _compat.autograd.check_linalg_errors(info, name)
    return outputs[:own]
