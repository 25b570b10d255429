"""Chooses what a program owns, and how many warps it has, by an estimate of a step's time on an H100.

An axis that is *cut* is shared out among the programs in blocks. A program has all of each other axis, padded to a
power of two. A value that lacks a cut axis has a *replica* in each program along that axis.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...compiler.frontend.advice import with_advice
from ...compiler.frontend.refusal import Refusal
from ...compiler.ir import Axes, Axis
from ...gpu import Gpu
from ...sizes import MB, cdiv, next_power_of_2
from .exchange import WARPS
from .large_products import LargeProducts, Room
from .passes import Passes, numel
from .work import REGISTERS, Work

MAX_CUT_AXES = 3
MAX_LIVE = 1.25 * REGISTERS  # numbers that a program holds at once. What the registers lack is spilled to the L1 cache
MIN_LARGE_MATRIX = 8192  # elements. A row program multiplies by a smaller matrix sooner than an exchange would end


class Tiling(NamedTuple):
    blocks: dict[Axis, int]  # of the cut axes
    warps: int
    microseconds: float = 0.0  # of a step, in both passes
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
    work = Work(passes)
    tilings = list(candidates(work))
    fitting = [tiling for tiling in tilings if work.live(tiling) <= MAX_LIVE]
    timed = [tiling._replace(microseconds=work.microseconds(tiling, multiprocessors)) for tiling in fitting]
    timed += with_product_programs(passes, gpu, precision) if gpu else ()
    if not timed:
        raise _too_large(passes, tilings)
    return min(timed, key=lambda tiling: tiling.microseconds)


def _too_large(passes: Passes, tilings: Sequence[Tiling]) -> Refusal:
    large = {matrix for matrix in passes.step.matrices if matrix.numel >= MIN_LARGE_MATRIX}
    if (live := min(map(Work(passes, large).live, tilings))) <= MAX_LIVE:
        size = sum(matrix.numel * matrix.dtype.itemsize for matrix in large) / MB
        return Refusal(f"the step's {size:.3g} MiB of weights and its batch do not fit in the GPU's registers together")
    needs = f"needs {live} numbers at once, and a multiprocessor holds {REGISTERS}"
    return Refusal(with_advice(f"the smallest part of the step that is independent of the rest {needs}"))


def candidates(work: Work) -> Iterator[Tiling]:
    """The cut axes are among those of the largest value."""
    independent = [axis for axis in work.largest if axis in work.passes.lowered.independent]
    axes = [axis for axis in independent if axis in sorted(independent, reverse=True)[:MAX_CUT_AXES]]
    return (Tiling(blocks, warps) for blocks in _cuts(axes, work) for warps in (1, 2, 4, 8, 16))


def _cuts(axes: Sequence[Axis], work: Work) -> Iterator[dict[Axis, int]]:
    # Triton lays out a product of several rows badly: two took from 2 to 80 times as long as one.
    largest = 1 if work.terms else 1024
    options = [[1 << n for n in range((min(axis.size, largest) - 1).bit_length() + 1)] for axis in axes]
    for blocks in itertools.product(*options):
        yield {axis: block for axis, block in zip(axes, blocks, strict=True) if block < axis.size}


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
        for blocks in _cuts(axes, work):
            tiling = Tiling(blocks, WARPS)
            room = Room(matrices, gpu.multiprocessors - tiling.programs, gpu.shared_bytes, precision)
            if work.live(tiling) <= MAX_LIVE:
                row_time, rows = work.microseconds(tiling, gpu.multiprocessors) / 2, tiling.elements(large[0].rows)
                if (time := sum(own.microseconds(room, row_time, rows) for own in both)) < math.inf:
                    yield tiling._replace(microseconds=time, room=room)
