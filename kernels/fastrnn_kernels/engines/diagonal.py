"""The diagonal engine, for a cell that has no product: one launch, in which no program needs another."""

from collections.abc import Sequence

from ..compiler.backend import Product
from ..device.spec import Config, Recurrence, Shape
from ..planning.gpu import Gpu
from .engine import Engine, Plan


class Diagonal(Engine):
    name = "diagonal"

    def plan(self, recurrence: Recurrence, B: int, gpu: Gpu | None) -> Plan | None:
        if recurrence.cell.products:
            return None
        return self.independent_plan(self.row_spec(recurrence, 128), recurrence, B, 0, "the step has no matrix product")

    def configure(self, shape: Shape, products: Sequence[Product], **choices: int) -> tuple[Config, list[None]]:
        return Config(), [None] * len(products)


DIAGONAL = Diagonal()
