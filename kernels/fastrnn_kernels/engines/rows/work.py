"""Estimates what a step costs in a given tiling. The constants are fitted to an H200's times."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from ...compiler.frontend.aten.graph import Value
from ...compiler.ir import Along, Axes, Node
from ...sizes import cdiv
from .passes import Passes, numel

if TYPE_CHECKING:
    from .tiling import Tiling

REGISTERS = 65536  # of a multiprocessor
CYCLES = 1700  # in a microsecond
BYTES = 3.5e6  # that cross the memory bus in a microsecond
SECTOR = 8  # numbers of fp32
MOVE, SHUFFLE = 8, 2  # the instructions for a load's or a store's addresses, and those that a shuffle counts for
ALONE, SHARED = 1.5, 1.0  # cycles for an instruction: in a lone warp, and for each warp that shares its scheduler
STEP_WAIT, SHUFFLE_WAIT, BARRIER_WAIT = 300, 25, 40  # cycles. A barrier's grow with the doublings of the warps

# The instructions that an operator takes for each element. One that is not here takes one.
COSTS = dict.fromkeys(["expand", "item", "constant", "integer", "arange", "state", "d_state", "param"], 0)
COSTS |= {"sigmoid": 8, "exp": 8, "exp2": 6, "rsqrt": 6, "div": 12, "sqrt": 12, "tanh": 18, "pow": 200, "window": 6}
COSTS |= dict.fromkeys("expm1 log log2 log10 log1p sin cos tan sinh cosh atan erf".split(), 25)  # noqa: SIM905
ACROSS_THREADS = ("sum", "max", "window", "permute", "matmul", "matmul_grad")


class _Layout(NamedTuple):
    """How Triton usually spreads a tile: four elements of the last axis to a thread, and then lanes and warps from the
    last axis to the first. Each field has an entry for each axis."""

    lane_bits: list[int]
    warp_bits: list[int]
    elements: list[int]  # of one thread

    @classmethod
    def of(cls, axes: Axes, tiling: Tiling) -> _Layout:
        bits = [tiling.extent(axis).bit_length() - 1 for axis in axes]
        left, taken = [5, tiling.warps.bit_length() - 1], [[0] * len(axes), [0] * len(axes)]
        wide = max(0, min(2, sum(bits) - sum(left))) if axes and axes[-1].size % 4 == 0 else 0
        for dim in reversed(range(len(axes))):
            kept = min(wide, bits[dim]) * (dim == len(axes) - 1)
            for level in range(2):
                taken[level][dim] = min(left[level], bits[dim] - kept)
                left[level], bits[dim] = left[level] - taken[level][dim], bits[dim] - taken[level][dim]
        return cls(taken[0], taken[1], [1 << own for own in bits])


class Work:
    """What a step computes, moves and holds, by the axes of the values. Others multiply by the `large` matrices."""

    def __init__(self, passes: Passes, large: Collection[Value] = ()) -> None:
        self.passes, types, lowered, gradients = passes, passes.types, passes.lowered, passes.gradients
        self.largest = max((types[node].axes for node in passes.forward), key=numel)
        self.instructions, self.exchanges = Counter[Axes](), Counter[tuple[Axes, tuple[int, ...]]]()
        for node in (*passes.forward, *passes.backward):
            if node.op in ("matmul", "matmul_grad") and lowered.products[node.attr].matrix in large:
                continue
            axes, dims = self._spanned(node)
            self.instructions[axes] += COSTS.get(node.op, 1)
            if node.op in ACROSS_THREADS:
                self.exchanges[axes, dims] += 1
        inputs = [load.axes for load in lowered.inputs]
        kept = [types[node].axes for node in (*passes.saved, *passes.operands.values(), *gradients.products.values())]
        self.streamed = Counter([*inputs, *lowered.outputs, *kept] * 2)
        self.partial = Counter(inputs[index] for index in gradients.inputs)
        lowered = lowered._replace(products=[each for each in lowered.products if each.matrix not in large])
        matrices = {each.matrix: each.summed + each.columns for each in lowered.products if not each.is_lookup}
        params = [load.axes for load in lowered.params]
        self.held = Counter([*params, *(params[n] for n in gradients.params), *matrices.values(), *lowered.states * 3])
        self.held[self.largest] += 3
        self.terms = {each.rows + each.summed + each.columns for each in lowered.products if not each.is_lookup}
        self.sizes = {types[node].axes for node in (*passes.forward, *passes.backward)}

    def _spanned(self, node: Node) -> Along:
        """The axes of the node's work, and those along which threads exchange numbers for it."""
        if node.op in ("sum", "max"):
            return Along(*node.attr)
        if node.op in ("matmul", "matmul_grad"):
            _, rows, summed, columns, _ = self.passes.lowered.products[node.attr]
            summed, columns = (summed, columns) if node.op == "matmul" else (columns, summed)
            return Along(rows + summed + columns, tuple(range(len(rows), len(rows + summed))))
        axes = self.passes.types[node].axes
        return Along(axes, (len(axes) - 1,) if axes else ())

    def live(self, tiling: Tiling) -> int:
        held = sum(count * tiling.elements(axes) for axes, count in self.held.items())
        return max(held, 4 * max(map(tiling.elements, self.sizes)), *(tiling.elements(x) // 2 for x in self.terms))

    def microseconds(self, tiling: Tiling, multiprocessors: int) -> float:
        threads, layout = 32 * tiling.warps, _Layout.of(self.largest, tiling)
        shares = dict(zip(self.largest, layout.elements, strict=True))

        def each_thread(axes: Axes) -> int:
            """A smaller value is mostly laid out as a slice of the largest, and so is computed by several threads."""
            return max(math.prod(shares.get(axis, 1) for axis in set(axes)), cdiv(tiling.elements(axes), threads))

        instructions = sum(count * each_thread(axes) for axes, count in self.instructions.items())
        moves = sum(count * (MOVE + each_thread(axes)) for axes, count in (self.streamed + self.partial).items())
        shuffles = waiting = 0
        for (axes, dims), count in self.exchanges.items():
            own = _Layout.of(axes, tiling)
            lane_bits, warp_bits = (sum(bits[dim] for dim in dims) for bits in (own.lane_bits, own.warp_bits))
            if any(tiling.extent(axes[dim]) > 1 for dim in dims):
                results = math.prod(size for dim, size in enumerate(own.elements) if dim not in dims)
                shuffles += count * (results * lane_bits + (warp_bits > 0) * (results + 4) + 4)
                waiting += count * (SHUFFLE_WAIT * lane_bits + BARRIER_WAIT * tiling.warps.bit_length())
        registers, limit = 48 + 0.8 * self.live(tiling) / threads, min(255, REGISTERS // threads)
        work = (instructions + moves + SHUFFLE * shuffles) * max(1, registers / limit) ** 3  # which spills
        resident = max(1, min(int(REGISTERS / (threads * min(registers, limit))), 2048 // threads, 32))
        programs = cdiv(tiling.programs, multiprocessors)
        together = min(programs, resident) * tiling.warps / 4  # the warps that share a scheduler
        cycles = STEP_WAIT + waiting + work * math.hypot(ALONE, SHARED * together)
        return math.hypot(cycles * cdiv(programs, resident) / CYCLES, self._bytes(tiling) / BYTES)

    def _bytes(self, tiling: Tiling) -> float:
        def moved(axes: Axes) -> float:
            run = tiling.blocks.get(axes[-1], SECTOR) if axes else SECTOR
            return 4 * numel(axes) * max(1, SECTOR / run)

        streamed = sum(count * moved(axes) for axes, count in self.streamed.items())
        return streamed + sum((3 * tiling.replicas(axes) - 2) * n * moved(axes) for axes, n in self.partial.items())
