"""The LSTM, in torch's gate order: i, f, g, o."""

from collections.abc import Sequence

from torch import Tensor

from .._compat import jit, tl  # noqa: F401 (the interpreter looks for tl beside every jit function)
from .activations import sigmoid, tanh
from .cell import Cell


@jit
def step_fwd(wx, rh, c):
    i, f, g, o = sigmoid(wx[0] + rh[0]), sigmoid(wx[1] + rh[1]), tanh(wx[2] + rh[2]), sigmoid(wx[3] + rh[3])
    return f * c + i * g, (i, f, g, o)


@jit
def output(gates, c):
    return gates[3] * tanh(c)


@jit
def output_slopes(gates, c):
    o, squashed = gates[3], tanh(c)
    return o * (1 - squashed * squashed), squashed * o * (1 - o)


@jit
def step_bwd(gates, c, dc, do):
    i, f, g, _ = gates
    d = (dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g * g), do)
    return d, d, dc * f


def plain_step(wx: Sequence[Tensor], rh: Sequence[Tensor], c: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = (a + b for a, b in zip(wx, rh, strict=True))
    return f.sigmoid() * c + i.sigmoid() * g.tanh(), o.sigmoid()


def plain_output(o: Tensor, c: Tensor) -> Tensor:
    return o * c.tanh()


LSTM = Cell(
    name="lstm",
    gates=4,
    step_fwd=step_fwd,
    step_bwd=step_bwd,
    output=output,
    output_slopes=output_slopes,
    plain_step=plain_step,
    plain_output=plain_output,
)
