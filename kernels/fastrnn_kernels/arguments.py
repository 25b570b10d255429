"""The arguments of one layer, as the modules pass them to the kernels or to the reference loop."""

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


class RowMasks(NamedTuple):
    """The masks that exempt rows from a step."""

    lengths: Tensor | None  # [B] int64: steps at or past a row's length change nothing, and output zeros
    resets: Tensor | None  # [T, B] bool: the state is zeroed before that step


class LayerConfig(NamedTuple):
    """The settings of a layer that its tensors do not tell."""

    cell: str
    directions: int = 1  # the second runs in reverse time, and fills the second half of each output
    carries_norm: bool = False  # the next step gets the normalised c, rather than only the output
    eps: float = 1e-5
    zoneout: float = 0.0  # zoneout in eval: the share of the old h that every unit keeps
    has_zoneout_mask: bool = False  # in training: [T, B, H], true for the units that take their new value
    outputs_every_state: bool = False  # c is an output at every step, as h is
