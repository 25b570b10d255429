"""The diagonal engine, for a cell that has no product: one launch, in which no program needs another."""

import math
from collections.abc import Sequence

from ..compiler.backend import Cell, Product
from ..gpu import Gpu
from ..spec import Config, Problem, Shape
from .engine import CALL_TIME, Engine, Plan


class Diagonal(Engine):
    name = "diagonal"

    def plan(self, problem: Problem, B: int, gpu: Gpu | None) -> Plan | None:
        if problem.cell.products:
            return None
        cell, sharing = problem.cell, problem.directions
        latency = (0.38 + 0.5 * cell.gathers + 0.002 * cell.operators) / sharing
        work = max(0.85 * problem.streaming_time(B, gpu.multiprocessors), arithmetic_time(cell, B, gpu)) if gpu else 0
        step = math.hypot(latency, work)  # the two overlap only in part
        S = self.row_spec(problem, 128)
        return self.independent_plan(S, problem, B, step, 2 * CALL_TIME, "the step has no matrix product")

    def configure(self, shape: Shape, products: Sequence[Product], **choices: int) -> tuple[Config, list[None]]:
        return Config(), [None] * len(products)


def arithmetic_time(cell: Cell, B: int, gpu: Gpu) -> float:
    """The microseconds that the operators of one step of both passes take, if they fill the GPU."""
    return cell.operators * B * cell.width / (170e3 * gpu.multiprocessors)


DIAGONAL = Diagonal()
