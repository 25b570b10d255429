"""Gives each value that the kernels load or store a place in a tensor.

A launch takes one list of `sequences`, each [T, B, row width]: the inputs, the products' operands, and then buffers.
The backward launch takes a second list with the same indices, for the gradients. A saved value lies where a gradient
will, so that the backward pass can overwrite it and needs no memory of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...sizes import GEMM_ALIGN, MMA_ALIGN, round_up
from .. import ir
from ..ir import Node
from . import saving
from .gradient import Blocks, Graph


class Signature(NamedTuple):
    """The tensors that a step is compiled for."""

    dtype: torch.dtype  # of both factors of a product
    inputs: tuple[torch.dtype, ...]
    params: tuple[torch.dtype, ...]
    first_states: tuple[torch.dtype, ...]
    last_states: tuple[torch.dtype, ...]
    outputs: tuple[torch.dtype, ...]
    input_needs_grad: tuple[bool, ...]
    param_needs_grad: tuple[bool, ...]
    directions: int = 1  # each output has the columns of this many directions
    projected: tuple[int, ...] = ()  # the inputs that a projection makes. Their rows are padded, and may be overwritten
    reloads_operands: bool = False  # the backward pass may read a value as it was rounded for a product
    is_users: bool = True  # a user's cell, whose arithmetic must be torch's. The built-in cells may take cheaper ways


class Slot(NamedTuple):
    """Where a value lies: `width` columns of a tensor in a list, or one if that is 0."""

    tensor: int
    column: int
    row_width: int  # 0 if the tensor has one row, which serves the whole batch
    width: int


class Buffer(NamedTuple):
    """One of the sequences. Its columns from `used` on are padding, which cuBLAS reads and so must be zeros."""

    row_width: int
    used: int
    dtype: torch.dtype


class Span(NamedTuple):
    """A range of a sequence's columns."""

    sequence: int
    start: int
    stop: int


@dataclass(frozen=True, kw_only=True)
class Product:
    """One of a step's matmuls. In each head, K units of the operand give N units of each of G gates."""

    index: int
    heads: int
    K: int
    N: int
    G: int
    K_aligned: int  # in its sequence, each head of the operand is padded with zeros to this
    sequence: int
    row_width: int
    gradient: Span  # where the gates' gradients lie
    state: int  # the state that is the whole operand, so that its gradient only adds to the state's; otherwise -1

    @property
    def size(self) -> int:
        """The number of its weights."""
        return self.heads * self.G * self.N * self.K


class Layout:
    """Each table maps a value to its slot, or a slot to what is stored there."""

    def __init__(self, step: ir.Step, graph: Graph, signature: Signature) -> None:
        self.signature = signature
        self.buffers = [self._input_buffer(index, spec) for index, spec in enumerate(step.inputs)]
        for weight in step.weights:
            row_width = weight.heads * _aligned_head(weight)
            self.buffers.append(Buffer(row_width, row_width, signature.dtype))

        self.gradients: dict[Slot, Node] = {}
        self.input_gradients = tuple(self._place_input_gradient(*each) for each in enumerate(graph.d_inputs))
        self.products = tuple(self._product(step, graph, index) for index in range(len(step.weights)))

        nodes = ir.topological_order([*graph.forward, *graph.backward])
        leaves = sorted((node for node in nodes if node.op in ("input", "param")), key=lambda node: node.attr)
        self.inputs = {
            node: self._block(node.attr[0], node.attr[1], node.width) for node in leaves if node.op == "input"
        }
        self.params = {node: _param_slot(step, *node.attr) for node in leaves if node.op == "param"}
        self.states = [Slot(index, 0, state.width, state.width) for index, state in enumerate(graph.new_states)]
        self.outputs = [Slot(n, 0, signature.directions * y.width, y.width) for n, y in enumerate(graph.outputs)]

        self.residuals = saving.residuals(graph.backward)
        self.saved: dict[Node, Slot] = {}  # what the backward pass loads
        self.stored: dict[Node, Slot] = {}  # the part of it that the forward pass has to store
        self._place_saved(graph)

        # Blocks of parameters that have the same gradient, as an LSTM's two biases do, share one sum over time.
        terms = list(dict.fromkeys(term for blocks in graph.d_params for term in blocks))
        columns = [round_up(term.width or 1, GEMM_ALIGN) for term in terms]
        self.sums_width = sum(columns)
        self.sums = {term: Slot(0, sum(columns[:n]), self.sums_width, term.width) for n, term in enumerate(terms)}

    def _input_buffer(self, index: int, spec: ir.Input) -> Buffer:
        used = spec.blocks * (spec.width or 1)
        is_projected = index in self.signature.projected
        return Buffer(round_up(used, GEMM_ALIGN) if is_projected else used, used, self.signature.inputs[index])

    def _block(self, sequence: int, block: int, width: int) -> Slot:
        return Slot(sequence, block * (width or 1), self.buffers[sequence].row_width, width)

    def _new_buffer(self, buffer: Buffer) -> int:
        self.buffers.append(buffer)
        return len(self.buffers) - 1

    def _place_gradients(self, sequence: int, blocks: Blocks) -> int:
        self.gradients |= {self._block(sequence, block, node.width): node for block, node in enumerate(blocks)}
        return sequence

    def _place_input_gradient(self, index: int, blocks: Blocks) -> int | None:
        if not blocks:
            return None
        in_place = index in self.signature.projected and blocks[0].width > 0  # every program reads a column
        sequence = index if in_place else self._new_buffer(self.buffers[index])
        return self._place_gradients(sequence, blocks)

    def _product(self, step: ir.Step, graph: Graph, index: int) -> Product:
        weight, sequence, state = step.weights[index], len(step.inputs) + index, graph.multiplied_states[index]
        return Product(
            index=index,
            heads=weight.heads,
            K=weight.operand_width // weight.heads,
            N=weight.width // weight.heads,
            G=weight.gates,
            K_aligned=_aligned_head(weight),
            sequence=sequence,
            row_width=self.buffers[sequence].row_width,
            gradient=self._place_product_gradient(graph.d_products[index]),
            state=state if state is not None and weight.heads == 1 else -1,
        )

    def _place_product_gradient(self, gates: Blocks) -> Span:
        """Gates that are only added to an input have that input's gradient, which is then stored once."""
        width, used = gates[0].width, len(gates) * gates[0].width
        for slot in self.gradients:
            buffer = self.buffers[slot.tensor]
            run = tuple(self.gradients.get(slot._replace(column=slot.column + n * width)) for n in range(len(gates)))
            is_aligned = not (slot.column % GEMM_ALIGN or used % GEMM_ALIGN or buffer.row_width % GEMM_ALIGN)
            if run == gates and buffer.dtype == self.signature.dtype and (used == buffer.used or is_aligned):
                return Span(slot.tensor, slot.column, buffer.row_width if used == buffer.used else slot.column + used)
        buffer = Buffer(round_up(used, GEMM_ALIGN), used, self.signature.dtype)
        return Span(self._place_gradients(self._new_buffer(buffer), gates), 0, buffer.row_width)

    def _place_saved(self, graph: Graph) -> None:
        signature, in_memory = self.signature, dict(self.inputs)
        dtypes = saving.storage_dtypes(graph, signature.dtype, signature.inputs, signature.params)
        for node in self.inputs:
            dtypes[node] = signature.inputs[node.attr[0]]
        for matmul, product in zip(graph.matmuls, self.products, strict=True):
            if signature.reloads_operands and product.heads == 1:
                (operand,) = matmul.args
                in_memory[operand], dtypes[operand] = self._block(product.sequence, 0, product.K), signature.dtype

        chosen = saving.choose_saved(self.residuals, dtypes, in_memory)
        self.saved = {node: in_memory[node] for node in chosen if node in in_memory}
        # Every program reads a column, so one of them could overwrite it before another has.
        free = [slot for slot in self.gradients if slot.width and slot not in self.saved.values()]
        for node in chosen:
            if node not in in_memory:
                self.saved[node] = self.stored[node] = self._take_slot(free, node.width, dtypes[node])

    def _take_slot(self, free: list[Slot], width: int, dtype: torch.dtype) -> Slot:
        for slot in free:
            if (slot.width, self.buffers[slot.tensor].dtype) == (width, dtype):
                free.remove(slot)
                return slot
        return self._block(self._new_buffer(Buffer(width or 1, width or 1, dtype)), 0, width)


def _aligned_head(weight: ir.Weight) -> int:
    return round_up(weight.operand_width // weight.heads, MMA_ALIGN)


def _param_slot(step: ir.Step, index: int, block: int) -> Slot:
    spec = step.params[index]
    row_width = spec.blocks * (spec.width or 1) if spec.batched else 0
    return Slot(index, block * (spec.width or 1), row_width, spec.width)


def tensors_of(slots: Sequence[Slot]) -> tuple[int, ...]:
    return tuple(sorted({slot.tensor for slot in slots}))
