"""`solve`, `inv` and `cholesky` raise if their `info` says so. A scan reads it after its last step."""

import torch
from torch import Tensor

from . import graph
from .graph import Graph, Kind


def with_checks_as_outputs(step: Graph) -> Graph:
    """With lengths, an output must start with the batch."""
    batch = next((value.shape[:1] for value in (*step.states, *step.inputs)), ())
    infos = [graph.expand(info, (*batch, *info.shape)) if info.kind == Kind.FIXED else info for info, _ in step.checks]
    return step._replace(outputs=[*step.outputs, *infos])


def checked(outputs: list[Tensor], step: Graph) -> list[Tensor]:
    """The outputs that are the cell's own. It raises torch's error, which counts the matrices of all steps."""
    own = len(outputs) - len(step.checks)
    for info, (_, name) in zip(outputs[own:], step.checks, strict=True):
        torch.ops.aten._linalg_check_errors(info, name, is_matrix=False)
    return outputs[:own]
