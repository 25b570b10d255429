"""A compiled step, as the engines take it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...device import affine_maps, exchange, math, reductions
from .. import ir
from . import codegen
from .gradient import differentiate
from .layout import Buffer, Layout, Product, Signature, Slot, tensors_of


@dataclass(frozen=True)
class Slots:
    """One table of slots. A jit function can take an object as a constant argument, but not a tuple of tuples."""

    items: tuple[Slot, ...]


class Total(NamedTuple):
    """A block of a parameter's gradient, and the column at which the backward loop sums it over time."""

    param: int
    column: int
    source: int
    width: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Cell:
    """The pointwise mathematics of a step, and where its values lie. Engines add the matmuls and the loop over time."""

    digest: str  # equal for cells that compile to the same kernels
    source: str
    signature: Signature
    row_params: tuple[bool, ...]  # for each parameter, whether it has a row for each row of the batch
    has_row_params: bool

    first_operands: Any  # codegen.py describes these functions
    step: Any
    recompute: Any
    gradient: Any
    finish: Any
    linear_step: Any  # None unless the step is affine in its states
    linear_gradient: Any
    compose: Any

    heads: int
    width: int  # that of the widest value
    products: tuple[Product, ...]
    forward_stages: tuple[tuple[int, ...], ...]  # indices of products
    backward_stages: tuple[tuple[int, ...], ...]
    gathers: int
    operators: int  # how many pointwise ones the two passes have
    residuals: int

    buffers: tuple[Buffer, ...]  # one for each of the sequences
    saved_sequences: tuple[int, ...]  # those that the backward pass reads
    read_params: tuple[int, ...]  # and the parameters that it reads
    gradient_sequences: tuple[int, ...]
    input_gradients: tuple[int | None, ...]  # the sequence of each input's gradient
    sums_width: int
    totals: tuple[Total, ...]

    inputs: Slots
    params: Slots
    states: Slots
    outputs: Slots
    stored: Slots
    saved: Slots
    early_gradients: Slots
    late_gradients: Slots
    early_sums: Slots
    late_sums: Slots


_cells_by_digest: dict[str, Cell] = {}


def supports(step: ir.Step) -> bool:
    """It does not if the backward method of an autograd.Function has a matrix product of its own."""
    nodes = ir.topological_order([*step.new_states, *step.outputs])
    return len({node.attr for node in nodes if node.op == "matmul"}) == len(step.weights)


def compile_cell(step: ir.Step, signature: Signature) -> Cell:
    """Equal steps give the same object, and so share their plans and kernels."""
    graph = differentiate(step, signature.input_needs_grad, signature.param_needs_grad, signature.is_users)
    layout = Layout(step, graph, signature)
    code = codegen.generate(graph, layout)
    nodes = ir.topological_order([*graph.forward, *graph.backward])
    backward = ir.topological_order(graph.backward, layout.saved)
    heads = step.weights[0].heads if step.weights else 1
    totals = tuple(
        Total(index, block * (term.width or 1), layout.sums[term].column, term.width or 1)
        for index, blocks in enumerate(graph.d_params)
        for block, term in enumerate(blocks)
    )
    facts: dict[str, Any] = {
        "source": code.source,
        "signature": signature,
        "row_params": tuple(param.batched for param in step.params),
        "has_row_params": any(param.batched for param in step.params),
        "heads": heads,
        "width": max(node.width for node in nodes),
        "products": layout.products,
        "forward_stages": code.forward_stages,
        "backward_stages": code.backward_stages,
        "gathers": code.gathers,
        "operators": sum(node.op in ir.POINTWISE for node in nodes),
        "residuals": len(layout.residuals),
        "buffers": tuple(layout.buffers),
        "saved_sequences": (*tensors_of(list(layout.saved.values())), *(each.sequence for each in layout.products)),
        "read_params": tuple(sorted({node.attr[0] for node in backward if node.op == "param"})),
        "gradient_sequences": tensors_of(list(layout.gradients)),
        "input_gradients": layout.input_gradients,
        "sums_width": layout.sums_width,
        "totals": totals,
    }
    tables: dict[str, Iterable[Slot]] = {"states": layout.states, "outputs": layout.outputs}
    tables |= {name: getattr(layout, name).values() for name in ("inputs", "params", "stored", "saved")}
    tables |= {name: getattr(code, name) for name in ("early_gradients", "late_gradients", "early_sums", "late_sums")}
    facts |= {name: Slots(tuple(slots)) for name, slots in tables.items()}
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
    if digest not in _cells_by_digest:
        source = f"from __future__ import annotations\n\n{code.source}"
        defined = codegen.define(f"cell_{digest}", source, affine_maps, exchange, math, reductions)
        functions: dict[str, Any] = {name: defined.get(name) for name in codegen.FUNCTIONS}
        _cells_by_digest[digest] = Cell(digest=digest, **facts, **functions)
    return _cells_by_digest[digest]
