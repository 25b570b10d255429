"""The diagonal engine, for a recurrent weight that is a vector: one launch, in which no program needs another."""

from __future__ import annotations

from .._compat import jit, tl
from ..device.spec import CellSpec, Config, Recurrence, Shape
from ..device.sync import publish_unsynchronized
from ..device.tile import load_vector
from ..planning.gpu import Gpu
from .engine import Engine, Plan


@jit
def load_weights(weight_hh, workspace, S: tl.constexpr):
    return load_vector(weight_hh, 1, S)[0]


@jit
def matmul(weights, h, published, workspace, sync_step, tile, S: tl.constexpr):
    return (weights * h,)


@jit
def start_matmul_bwd(weights, d_rh, workspace, sync_step, tile, S: tl.constexpr):
    return weights * d_rh[0]


@jit
def finish_matmul_bwd(pending, workspace, sync_step, tile, S: tl.constexpr):
    return pending


class Diagonal(Engine):
    name = "diagonal"

    load_weights = load_weights_bwd = load_weights
    publish = publish_unsynchronized
    matmul = matmul
    start_matmul_bwd = start_matmul_bwd
    finish_matmul_bwd = finish_matmul_bwd

    def plan(self, recurrence: Recurrence, B: int, gpu: Gpu | None) -> Plan | None:
        if not recurrence.cell.diagonal:
            return None
        return self.independent_plan(self.row_spec(recurrence, 128), recurrence, B, 0, "no unit reads another")

    def configure(self, shape: Shape, cell: CellSpec, **choices: int) -> Config:
        return Config()


DIAGONAL = Diagonal()
