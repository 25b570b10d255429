"""Checks that a fused module's weights survive the way from torch's layout to another project's, and back."""

from dataclasses import dataclass
from typing import Any

import torch

from fastrnn_bench.measure.checks.reference import Reference
from fastrnn_bench.measure.worker.built import Built
from fastrnn_bench.models.case import Case
from fastrnn_bench.models.registry import Model
from fastrnn_bench.results.schema import Finding

_TORCH_GATES = {4: "ifgo", 3: "rzn", 1: "h"}


@dataclass(frozen=True)
class _Layout:
    """Where a layout keeps the first input matrix. A round trip alone would forgive a wrong order of the gates."""

    matrix: str
    gates: tuple[str, ...]
    transposed: bool = True
    stacks: bool = True  # it has a form for several layers


_LAYOUTS = {
    "haste": _Layout("kernel", ("igfo", "zrn", "h"), stacks=False),
    "di-engine": _Layout("wx.0", ("ifog",)),
    "fastrnns": _Layout("layers.0.cell.weight_ih", ("ifgo",), transposed=False),
}


def check_layout(name: str, model: Model, case: Case, reference: Reference) -> list[Finding]:
    """No findings for a case that the layout cannot hold."""
    import fastrnn_kernels

    layout = _LAYOUTS[name]
    if case.bidirectional or (case.layers > 1 and not layout.stacks):
        return []
    problem = reference.checked_problem()
    subject = Built(model, problem, case, autograd=False).subject
    module: Any = subject.definition.forward
    exported = fastrnn_kernels.export_weights(module, name)

    blocks = problem.weights["weight_ih_l0"].split(case.hidden_size)
    by_gate = dict(zip(_TORCH_GATES[len(blocks)], blocks, strict=True))
    expected = torch.cat([by_gate[gate] for order in layout.gates if len(order) == len(blocks) for gate in order])
    in_order = torch.equal(exported[layout.matrix], expected.T if layout.transposed else expected)
    placed = Finding(tensor=layout.matrix, error=0.0, tolerance=0.0)
    if not in_order:
        placed = Finding(tensor=layout.matrix, defect="is not weight_ih_l0 in that layout's order of gates")

    for param in subject.params:
        torch.nn.init.constant_(param, torch.nan)
    fastrnn_kernels.load_weights(module, exported, name)
    return [placed, *reference.check(subject.forward(), None)]
