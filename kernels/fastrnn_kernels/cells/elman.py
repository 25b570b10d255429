"""The cells without gates: Elman's with tanh or ReLU, and IndRNN, whose recurrent weight is a vector."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from .._compat import jit, tl
from .activations import tanh
from .cell import Cell


@jit
def tanh_step(wx, rh, _):
    h = tanh(wx[0] + rh[0])
    return h, h


@jit
def tanh_step_bwd(h, _, dh, __):
    d = (dh * (1 - h * h),)
    return d, d, 0.0


@jit
def relu_step(wx, rh, _):
    a = wx[0] + rh[0]
    return tl.where(a < 0, 0.0, a), a  # tl.maximum would turn NaN into 0


@jit
def relu_step_bwd(a, _, dh, __):
    d = (tl.where(a <= 0, 0.0, dh),)
    return d, d, 0.0


def plain_tanh_step(wx: Sequence[Tensor], rh: Sequence[Tensor], _: Tensor) -> tuple[Tensor, None]:
    return (wx[0] + rh[0]).tanh(), None


def plain_relu_step(wx: Sequence[Tensor], rh: Sequence[Tensor], _: Tensor) -> tuple[Tensor, None]:
    return (wx[0] + rh[0]).relu(), None


TANH = Cell(name="tanh", gates=1, step_fwd=tanh_step, step_bwd=tanh_step_bwd, plain_step=plain_tanh_step)
RELU = Cell(name="relu", gates=1, step_fwd=relu_step, step_bwd=relu_step_bwd, plain_step=plain_relu_step)
INDEPENDENT = replace(TANH, name="indrnn", diagonal=True)
