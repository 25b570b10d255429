"""One layer, as the modules hand it to the kernels or to the plain loop."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Weights(NamedTuple):
    """One direction's parameters, under torch's names. A norm is present exactly when its gain is."""

    weight_ih: Tensor  # [G*H, I]
    weight_hh: Tensor  # [G*H, H], or [H] for a diagonal cell
    bias_ih: Tensor | None = None  # [G*H]
    bias_hh: Tensor | None = None  # [G*H]
    gain_ih: Tensor | None = None  # [G*H]
    gain_hh: Tensor | None = None  # [G*H]
    gain_c: Tensor | None = None  # [H]
    bias_c: Tensor | None = None  # [H]
    weight_hr: Tensor | None = None  # [P, H]; the kernels have no projection


class Masks(NamedTuple):
    """What exempts rows or units from a step."""

    lengths: Tensor | None = None  # [B] int64: steps at or past it change nothing, and output zeros
    resets: Tensor | None = None  # [T, B] bool: the state is zeroed before that step
    renewed: Tensor | None = None  # [T, B, H] bool, zoneout in training: the units that take their new value


class Direction(NamedTuple):
    """A layer has one of these, or two. The second walks time in reverse, and fills the second half of each output."""

    weights: Weights
    masks: Masks


class Form(NamedTuple):
    """What the layer computes, beyond what its tensors tell."""

    cell: str
    directions: int = 1
    carries_norm: bool = False  # the normalised c is the next step's memory, not only the output's input
    eps: float = 1e-5
    zoneout: float = 0.0  # zoneout in eval: the share of the old h that every unit keeps


def contiguous(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [tensor if tensor is None else tensor.contiguous() for tensor in tensors]
