"""Says where each value lies that the kernels load or store, and which tensors hold the values.

The gradient of a value with replicas is a sum of *partial* gradients, one for each replica. They are stored apart and
added after the loop, so that the order of the sum is fixed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...compiler.frontend.aten.graph import Value
from ...compiler.frontend.axes import Load
from ...compiler.frontend.axes.lower import contiguous_strides
from ...compiler.ir import Axes, Node
from ...sizes import round_up
from .passes import Passes, numel
from .tiling import Tiling

ALIGN = 16  # elements, which keeps each value's loads wide


class Place(NamedTuple):
    """Elements of the kernel's argument `tensor`. If it has a `clock`, that variable counts its rows."""

    tensor: str
    axes: Axes
    strides: tuple[int, ...]
    offset: int = 0
    clock: str = ""  # "time" in a sequence, "slot" in what is saved, and "step" within a launch
    row_stride: int = 0
    is_partial: bool = False  # each replica has its own elements, one after another


class Buffer(NamedTuple):
    """A tensor with a row of this shape for each step."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Factors(NamedTuple):
    """The buffers whose product is the gradient of a matrix. Each of the matrix's products has some of their rows."""

    matrix: Value
    padding: int | None  # for a look-up, and None for a product
    operands: str
    gradients: str
    rows: dict[int, slice]


class Memory:
    def __init__(self, passes: Passes, tiling: Tiling) -> None:
        self.passes, self.tiling, step, lowered = passes, tiling, passes.step, passes.lowered
        groups = {"input": step.inputs, "param": step.fixed, "state": step.states}
        self.names = {x: f"{kind}_{n}" for kind, group in groups.items() for n, x in enumerate(group)}
        self.inputs = [self._of_load(load, self.names[load.argument], "time") for load in lowered.inputs]
        self.params = [self._of_load(load, self.names[load.argument], "") for load in lowered.params]
        self.saves: dict[str, Buffer] = {}
        self.scratch: dict[str, Buffer] = {}  # for the steps of one backward launch
        self.partials: dict[str, Buffer] = {}  # for all steps
        self.operands: dict[int, Place] = {}
        self.d_products: dict[int, Place] = {}
        self.factors = self._add_factors()
        self.saved = self._add_saved()
        self.d_inputs = self._add_input_gradients()

        # One tensor carries the gradients of the states and the sums of the parameters' from launch to launch.
        self.carried_size = 0
        self.d_states = {n: self._carry(lowered.states[n]) for n in passes.gradients.states}
        self.d_params = {n: self._carry(lowered.params[n].axes) for n in passes.gradients.params}

    def whole(self, tensor: str, axes: Axes, clock: str = "") -> Place:
        return Place(tensor, axes, contiguous_strides(axes), 0, clock, numel(axes))

    def _of_load(self, load: Load, tensor: str, clock: str) -> Place:
        return Place(tensor, load.axes, load.strides, load.offset, clock, load.argument.numel)

    def _carry(self, axes: Axes) -> Place:
        place = self.whole("carried", axes)._replace(offset=self.carried_size, is_partial=True)
        self.carried_size += round_up(self.tiling.replicas(axes) * numel(axes), ALIGN)
        return place

    def _add_factors(self) -> list[Factors]:
        products, uses, found = self.passes.lowered.products, defaultdict(list), []
        for index in self.passes.operands:
            uses[products[index].matrix, products[index].padding if products[index].is_lookup else None].append(index)
        for n, ((matrix, padding), indices) in enumerate(uses.items()):
            own, count = Factors(matrix, padding, f"operands_{n}", f"d_products_{n}", {}), 0
            for index in indices:
                own.rows[index] = slice(count, count := count + numel(products[index].rows))
            K, N = numel(products[indices[0]].summed), numel(products[indices[0]].columns)
            self.saves[own.operands] = Buffer((count, K), matrix.dtype if padding is None else torch.int64)
            self.scratch[own.gradients] = Buffer((count, N), matrix.dtype)
            for index, rows in own.rows.items():
                product = products[index]
                operand = self.whole(own.operands, product.rows + product.summed, "slot")
                gradient = self.whole(own.gradients, product.rows + product.columns, "step")
                self.operands[index] = operand._replace(offset=rows.start * K, row_stride=count * K)
                self.d_products[index] = gradient._replace(offset=rows.start * N, row_stride=count * N)
            found.append(own)
        return found

    def _add_saved(self) -> dict[Node, Place]:
        passes, places, widths = self.passes, dict[Node, Place](), {"saved": 0, "saved_integers": 0}
        for node in passes.saved:
            if not passes.is_exact_operand(node):
                axes, dtype = passes.types[node]
                tensor = "saved_integers" if dtype == torch.int64 else "saved"
                places[node] = self.whole(tensor, axes, "slot")._replace(offset=widths[tensor])
                widths[tensor] += round_up(numel(axes), ALIGN)
        for (tensor, width), dtype in zip(widths.items(), (torch.float32, torch.int64), strict=True):
            self.saves |= {tensor: Buffer((width,), dtype)} if width else {}
        places = {node: place._replace(row_stride=widths[place.tensor]) for node, place in places.items()}
        for index, node in passes.operands.items():
            if node in passes.saved and self.saves[self.operands[index].tensor].dtype.itemsize >= 4:
                places.setdefault(node, self.operands[index])
        return places

    def _add_input_gradients(self) -> dict[int, Place]:
        """A gradient goes straight into that of its argument, unless it has to be added to another."""
        loads, places = self.passes.lowered.inputs, {}
        for index in self.passes.gradients.inputs:
            load, replicas = loads[index], self.tiling.replicas(loads[index].axes)
            if replicas == 1 and not overlap([other for other in loads if other.argument is load.argument]):
                places[index] = self._of_load(load, f"d_{self.names[load.argument]}", "time")
            else:
                tensor, size = f"partial_{index}", numel(load.axes)
                self.partials[tensor] = Buffer((replicas, size), torch.float32)
                places[index] = self.whole(tensor, load.axes, "time")._replace(
                    row_stride=replicas * size, is_partial=True
                )
        return places


def overlap(loads: Sequence[Load]) -> bool:
    """Whether two of these loads of one argument read the same element."""
    if len(loads) < 2:
        return False
    is_read = torch.zeros(loads[0].argument.numel, dtype=torch.bool, device="cpu")
    for load in loads:
        is_read.as_strided([axis.size for axis in load.axes], load.strides, load.offset).fill_(True)
    return int(is_read.sum()) < sum(numel(load.axes) for load in loads)
