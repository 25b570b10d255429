"""Chooses what a program owns, and how many warps it has, by an estimate of a step's time on an H100.

An axis that is *cut* is shared out among the programs in blocks. A program has all of each other axis, padded to a
power of two. A value that lacks a cut axis has a *replica* in each program along that axis.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from ...compiler.frontend.advice import with_advice
from ...compiler.frontend.aten.graph import Value
from ...compiler.frontend.refusal import Refusal
from ...compiler.ir import Axes, Axis, Node
from ...gpu import Gpu
from ...sizes import cdiv, next_power_of_2
from .exchange import WARPS
from .large_products import LargeProducts, Room
from .passes import Passes, numel

MAX_NODES = 1500  # in both passes together
MAX_CUT_AXES = 3
REGISTERS = 65536  # of a multiprocessor
MAX_LIVE = 1.25 * REGISTERS  # numbers that a program holds at once. What the registers lack is spilled to the L1 cache
CYCLES = 1700  # in a microsecond
BYTES = 2.5e6  # that cross the memory bus in a microsecond
SECTOR = 8  # numbers of fp32
MIN_LARGE_MATRIX = 8192  # elements. A row program multiplies by a smaller matrix sooner than an exchange would end

# The instructions that an operator takes for each element. One that is not here takes one.
COSTS = dict.fromkeys(["expand", "item", "constant", "integer", "arange", "state", "d_state", "param"], 0)
COSTS |= {"sigmoid": 8, "exp": 8, "exp2": 6, "rsqrt": 6, "div": 12, "sqrt": 12, "tanh": 18, "pow": 200, "window": 6}
COSTS |= dict.fromkeys("expm1 log log2 log10 log1p sin cos tan sinh cosh atan erf".split(), 25)  # noqa: SIM905
ACROSS_THREADS = ("sum", "max", "window", "permute", "matmul", "matmul_grad")


class Tiling(NamedTuple):
    blocks: dict[Axis, int]  # of the cut axes
    warps: int
    microseconds: float = 0.0  # of a step, in both passes
    stages: int = 0
    room: Room | None = None  # if product programs multiply by the large matrices

    @property
    def programs(self) -> int:
        return self.replicas(())

    def extent(self, axis: Axis) -> int:
        return self.blocks.get(axis) or next_power_of_2(axis.size)

    def elements(self, axes: Iterable[Axis]) -> int:
        return math.prod(map(self.extent, axes))

    def count(self, axis: Axis) -> int:
        """How many blocks a cut axis has."""
        return cdiv(axis.size, self.blocks[axis])

    def lacking(self, axes: Axes) -> list[Axis]:
        return [axis for axis in self.blocks if axis not in axes]

    def replicas(self, axes: Axes) -> int:
        return math.prod(map(self.count, self.lacking(axes)))


def choose_tiling(passes: Passes, gpu: Gpu | None, precision: str) -> Tiling:
    """Raises a `Refusal` if no program could hold its share of the step. No `gpu` means Triton's interpreter."""
    multiprocessors = gpu.multiprocessors if gpu else 2
    if (count := len(passes.forward) + len(passes.backward)) > MAX_NODES:
        raise Refusal(f"the step and its gradient have {count} operators, whose kernels would take minutes to compile")
    work = Work(passes)
    tilings = list(candidates(work))
    fitting = [tiling for tiling in tilings if work.live(tiling) <= MAX_LIVE]
    timed = [tiling._replace(microseconds=work.microseconds(tiling, multiprocessors)) for tiling in fitting]
    timed += with_product_programs(passes, gpu, precision) if gpu else ()
    if not timed:
        needs = f"needs {min(map(work.live, tilings))} numbers at once, and a multiprocessor holds {REGISTERS}"
        raise Refusal(with_advice(f"the smallest part of the step that is independent of the rest {needs}"))
    return min(timed, key=lambda tiling: tiling.microseconds)


def candidates(work: Work) -> Iterator[Tiling]:
    """The cut axes are among those of the largest value."""
    independent = [axis for axis in work.largest if axis in work.passes.lowered.independent]
    axes = [axis for axis in independent if axis in sorted(independent, reverse=True)[:MAX_CUT_AXES]]
    options = [[1 << n for n in range(min(axis.size - 1, 1023).bit_length() + 1)] for axis in axes]
    for blocks, warps in itertools.product(itertools.product(*options), (1, 2, 4, 8, 16)):
        yield Tiling({axis: block for axis, block in zip(axes, blocks, strict=True) if block < axis.size}, warps)


def with_product_programs(passes: Passes, gpu: Gpu, precision: str) -> Iterator[Tiling]:
    """The timed tilings in which the largest matrices have programs of their own, and all programs are resident."""
    products = [product for product in passes.lowered.products if not product.is_lookup]
    for least in sorted({product.matrix.numel for product in products if product.matrix.numel >= MIN_LARGE_MATRIX}):
        large = [product for product in products if product.matrix.numel >= least]
        if len({numel(product.rows) for product in large}) > 1:
            continue
        matrices = frozenset(product.matrix for product in large)
        both = [LargeProducts(nodes, passes.lowered.products, matrices) for nodes in (passes.forward, passes.backward)]
        work = Work(passes, matrices)
        # Only one program may use a mailbox, so no large product may have replicas.
        axes = sorted(passes.lowered.independent.intersection(*(product.rows for product in large)))
        for blocks in itertools.product(*([1 << n for n in range((axis.size - 1).bit_length() + 1)] for axis in axes)):
            tiling = Tiling({axis: block for axis, block in zip(axes, blocks, strict=True) if block < axis.size}, WARPS)
            room = Room(matrices, gpu.multiprocessors - tiling.programs, gpu.shared_bytes, precision)
            if work.live(tiling) <= MAX_LIVE:
                row_time, rows = work.microseconds(tiling, gpu.multiprocessors) / 2, tiling.elements(large[0].rows)
                if (time := sum(own.microseconds(room, row_time, rows) for own in both)) < math.inf:
                    yield tiling._replace(microseconds=time, room=room)


class Work:
    """What a step computes, moves and holds, by the axes of the values. Others multiply by the `large` matrices."""

    def __init__(self, passes: Passes, large: Collection[Value] = ()) -> None:
        self.passes, types, lowered, gradients = passes, passes.types, passes.lowered, passes.gradients
        self.largest = max((types[node].axes for node in passes.forward), key=numel)
        self.instructions, self.exchanges = Counter[Axes](), Counter[tuple[Axes, Axes]]()
        for node in (*passes.forward, *passes.backward):
            if node.op in ("matmul", "matmul_grad") and lowered.products[node.attr].matrix in large:
                continue
            spanned = self._spanned(node)
            self.instructions[spanned] += COSTS.get(node.op, 1)
            if node.op in ACROSS_THREADS:
                self.exchanges[spanned, types[node].axes] += 1
        inputs = [load.axes for load in lowered.inputs]
        kept = [types[node].axes for node in (*passes.saved, *passes.operands.values(), *gradients.products.values())]
        self.streamed = Counter([*inputs, *lowered.outputs, *kept] * 2)
        self.partial = Counter(inputs[index] for index in gradients.inputs)
        lowered = lowered._replace(products=[each for each in lowered.products if each.matrix not in large])
        matrices = {each.matrix: each.summed + each.columns for each in lowered.products if not each.is_lookup}
        params = [load.axes for load in lowered.params]
        self.held = Counter([*params, *(params[n] for n in gradients.params), *matrices.values(), *lowered.states * 3])
        self.held[self.largest] += 3
        self.terms = {each.rows + each.summed + each.columns for each in lowered.products}
        self.sizes = {types[node].axes for node in (*passes.forward, *passes.backward)}

    def _spanned(self, node: Node) -> Axes:
        if node.op in ("matmul", "matmul_grad"):
            product = self.passes.lowered.products[node.attr]
            return product.rows + product.summed + product.columns
        return node.attr.axes if node.op in ("sum", "max") else self.passes.types[node].axes

    def live(self, tiling: Tiling) -> int:
        held = sum(count * tiling.elements(axes) for axes, count in self.held.items())
        return max(held, 4 * max(map(tiling.elements, self.sizes)), *(tiling.elements(x) // 2 for x in self.terms))

    def microseconds(self, tiling: Tiling, multiprocessors: int) -> float:
        threads = 32 * tiling.warps

        def each_thread(axes: Sequence[Axis]) -> int:
            return cdiv(tiling.elements(axes), threads)

        instructions = sum(count * each_thread(axes) for axes, count in self.instructions.items())
        instructions += sum(count * (8 + each_thread(axes)) for axes, count in (self.streamed + self.partial).items())
        waiting = 400
        for (spanned, result), count in self.exchanges.items():
            if tiling.elements(spanned) > tiling.elements(result) or spanned == result:
                instructions += count * (20 + 2 * min(each_thread(spanned), tiling.elements(result)))
                waiting += count * (120 if tiling.warps == 1 else 200)
        registers = 40 + self.live(tiling) / threads
        limit = min(255, REGISTERS // threads)
        instructions = round(instructions * max(1, registers / limit) ** 3)  # spills
        resident = max(1, min(int(REGISTERS / (threads * min(registers, limit))), 2048 // threads, 32))
        programs = cdiv(tiling.programs, multiprocessors)
        latency = cdiv(programs, resident) * (waiting + instructions * max(2, tiling.warps / 4))
        throughput = 1.3 * programs * instructions * tiling.warps / 4
        return max(latency / CYCLES, throughput / CYCLES) + 0.5 * self._bytes(tiling) / BYTES

    def _bytes(self, tiling: Tiling) -> float:
        def moved(axes: Axes) -> float:
            run = tiling.blocks.get(axes[-1], SECTOR) if axes else SECTOR
            return 4 * numel(axes) * max(1, SECTOR / run)

        streamed = sum(count * moved(axes) for axes, count in self.streamed.items())
        return streamed + sum((2 * tiling.replicas(axes) - 1) * n * moved(axes) for axes, n in self.partial.items())
