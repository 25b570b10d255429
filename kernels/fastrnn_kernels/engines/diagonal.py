"""The diagonal engine, for a cell that has no product: one launch, in which no program needs another."""

from collections.abc import Sequence

from ..compiler.backend import Product
from ..device.spec import Config, Problem, Shape
from ..gpu import Gpu
from .engine import CALL_TIME, Engine, Plan


class Diagonal(Engine):
    name = "diagonal"

    def plan(self, problem: Problem, B: int, gpu: Gpu | None) -> Plan | None:
        if problem.cell.products:
            return None
        latency = 0.5 * (1 + problem.cell.gathers)
        step = max(latency, problem.streaming_time(B, gpu.multiprocessors)) if gpu else latency
        S = self.row_spec(problem, 128)
        return self.independent_plan(S, problem, B, step, 2 * CALL_TIME, "the step has no matrix product")

    def configure(self, shape: Shape, products: Sequence[Product], **choices: int) -> tuple[Config, list[None]]:
        return Config(), [None] * len(products)


DIAGONAL = Diagonal()
