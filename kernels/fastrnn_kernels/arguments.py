"""The arguments of one layer, as the modules pass them to the kernels or to the reference loop."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Weights(NamedTuple):
    """One direction's parameters, under torch's names. A norm is present exactly when its gain is."""

    weight_ih: Tensor  # [G*H, I]
    weight_hh: Tensor  # [G*H, H or P], or [H] for a diagonal cell
    bias_ih: Tensor | None = None  # [G*H]
    bias_hh: Tensor | None = None  # [G*H]
    gain_ih: Tensor | None = None  # [G*H]
    gain_hh: Tensor | None = None  # [G*H]
    gain_c: Tensor | None = None  # [H]
    bias_c: Tensor | None = None  # [H]
    weight_hr: Tensor | None = None  # [P, H]


class Masks(NamedTuple):
    """The masks that exempt rows or units from a step."""

    lengths: Tensor | None = None  # [B] int64: steps at or past a row's length change nothing, and output zeros
    resets: Tensor | None = None  # [T, B] bool: the state is zeroed before that step
    zoneout_mask: Tensor | None = None  # [T, B, H] bool, in training: the units that take their new value


class RowMasks(NamedTuple):
    """The first two of those, which the loops apply for any cell."""

    lengths: Tensor | None
    resets: Tensor | None


class Direction(NamedTuple):
    """A layer has one or two of these. The second runs in reverse time, and fills the second half of each output."""

    weights: Weights
    masks: Masks


class LayerConfig(NamedTuple):
    """The settings of a layer that its tensors do not tell."""

    cell: str
    directions: int = 1
    carries_norm: bool = False  # the next step gets the normalised c, rather than only the output
    eps: float = 1e-5
    zoneout: float = 0.0  # zoneout in eval: the share of the old h that every unit keeps
    has_zoneout_mask: bool = False
    outputs_every_state: bool = False  # c is an output at every step, as h is


class Outputs(NamedTuple):
    """What a stack of L layers of D directions gives."""

    y: Tensor  # [T, B, D*width]: the last layer's h at every step
    cs: Tensor | None  # likewise its c, if the config asks for it
    h: Tensor  # [L*D, B, width]: the last states
    c: Tensor | None

    @staticmethod
    def of(sequences: Sequence[Tensor], states: Sequence[Tensor]) -> "Outputs":
        cs, c = (tensors[1] if len(tensors) == 2 else None for tensors in (sequences, states))
        return Outputs(sequences[0], cs, states[0], c)


def contiguous(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [tensor if tensor is None else tensor.contiguous() for tensor in tensors]
