"""Checks that a fused module's weights can be exported to another project's layout, and loaded back."""

from dataclasses import dataclass
from typing import Any

import torch

from fastrnn_bench.measure.checks.reference import Reference
from fastrnn_bench.measure.worker.built import BuiltModel
from fastrnn_bench.models.case import Case
from fastrnn_bench.models.registry import Model
from fastrnn_bench.results.schema import Finding

_TORCH_GATES = {4: "ifgo", 3: "rzn", 1: "h"}


@dataclass(frozen=True)
class _Layout:
    """How a layout stores the first input matrix. A round trip alone would not reveal a wrong order of the gates."""

    matrix: str
    gates: tuple[str, ...]  # the order of the gates, for each kind of cell
    transposed: bool = True
    multilayer: bool = True  # the layout can hold several layers


_LAYOUTS = {
    "haste": _Layout("kernel", ("igfo", "zrn", "h"), multilayer=False),
    "di-engine": _Layout("wx.0", ("ifog",)),
    "fastrnns": _Layout("layers.0.cell.weight_ih", ("ifgo",), transposed=False),
}


def check_layout(name: str, model: Model, case: Case, reference: Reference) -> list[Finding]:
    """Returns no findings for a case that the layout cannot hold."""
    import fastrnn_kernels

    layout = _LAYOUTS[name]
    if case.bidirectional or case.proj_size or (case.layers > 1 and not layout.multilayer):
        return []
    problem = reference.checked_problem()
    harness = BuiltModel(model, problem, case, autograd=False).harness
    module: Any = harness.definition.forward
    exported = fastrnn_kernels.export_weights(module, name)

    blocks = problem.weights["weight_ih_l0"].split(case.hidden_size)
    by_gate = dict(zip(_TORCH_GATES[len(blocks)], blocks, strict=True))
    expected = torch.cat([by_gate[gate] for order in layout.gates if len(order) == len(blocks) for gate in order])
    in_order = torch.equal(exported[layout.matrix], expected.T if layout.transposed else expected)
    gate_order = Finding(tensor=layout.matrix, error=0.0, tolerance=0.0)
    if not in_order:
        gate_order = Finding(tensor=layout.matrix, defect="is not weight_ih_l0 in that layout's order of gates")

    for param in harness.params:
        torch.nn.init.constant_(param, torch.nan)
    fastrnn_kernels.load_weights(module, exported, name)
    return [gate_order, *reference.check(harness.forward(), None)]
