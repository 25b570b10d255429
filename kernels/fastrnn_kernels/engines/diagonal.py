"""The diagonal engine, for a cell that has no product: one launch, in which no program needs another."""

from collections.abc import Sequence

from ..compiler.backend import Product
from ..device.spec import Config, Problem, Shape
from ..gpu import Gpu
from .engine import Engine, Plan


class Diagonal(Engine):
    name = "diagonal"

    def plan(self, problem: Problem, B: int, gpu: Gpu | None) -> Plan | None:
        if problem.cell.products:
            return None
        return self.independent_plan(self.row_spec(problem, 128), problem, B, 0, "the step has no matrix product")

    def configure(self, shape: Shape, products: Sequence[Product], **choices: int) -> tuple[Config, list[None]]:
        return Config(), [None] * len(products)


DIAGONAL = Diagonal()
