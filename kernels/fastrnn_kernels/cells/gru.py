"""The GRU, in torch's gate order: r, z, n. The reset gate scales the state's share of n, its bias included."""

from collections.abc import Sequence

from torch import Tensor

from .._compat import jit, tl  # noqa: F401 (the interpreter looks for tl beside every jit function)
from .activations import sigmoid, tanh
from .cell import Cell


@jit
def step_fwd(wx, rh, h):
    r, z = sigmoid(wx[0] + rh[0]), sigmoid(wx[1] + rh[1])
    n = tanh(wx[2] + r * rh[2])
    return n + z * (h - n), (r, z, n, rh[2])


@jit
def step_bwd(gates, h, dh, _):
    r, z, n, rh_n = gates
    dn = dh * (1 - z) * (1 - n * n)
    dr, dz = dn * rh_n * r * (1 - r), dh * (h - n) * z * (1 - z)
    return (dr, dz, dn), (dr, dz, dn * r), dh * z


def plain_step(wx: Sequence[Tensor], rh: Sequence[Tensor], h: Tensor) -> tuple[Tensor, None]:
    r, z = (wx[0] + rh[0]).sigmoid(), (wx[1] + rh[1]).sigmoid()
    n = (wx[2] + r * rh[2]).tanh()
    return n + z * (h - n), None


GRU = Cell(name="gru", gates=3, additive=False, step_fwd=step_fwd, step_bwd=step_bwd, plain_step=plain_step)
