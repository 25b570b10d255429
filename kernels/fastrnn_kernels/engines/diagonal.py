"""The diagonal engine, for a cell that has no product: one launch, in which no program needs another."""

import math
from collections.abc import Sequence

from ..compiler.backend import Product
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
        memory = 0.7 * problem.streaming_time(B, gpu.multiprocessors) if gpu else 0
        arithmetic = arithmetic_time(cell.operators, B * cell.width, gpu) if gpu else 0
        step = math.hypot(latency, max(memory, arithmetic))  # they overlap only in part. It is fitted on an H200
        S = self.row_spec(problem, 128)
        return self.independent_plan(S, problem, B, step, 2 * CALL_TIME, "the step has no matrix product")

    def configure(self, shape: Shape, products: Sequence[Product], **choices: int) -> tuple[Config, list[None]]:
        return Config(), [None] * len(products)


def arithmetic_time(operators: int, units: int, gpu: Gpu) -> float:
    """The microseconds that so many operators take on each of so many units, if they fill the GPU."""
    return operators * units / (170e3 * gpu.multiprocessors)


DIAGONAL = Diagonal()
