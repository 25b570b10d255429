"""The seven modules. They only hold parameters and settings; `Recurrent` runs them."""

import math
from typing import Any

import torch
from torch import nn

from .. import _compat
from ..cells.setup import setup_of
from .drop_in import DropIn
from .recurrent import Recurrent

CELL_NORMS = ("carried", "output", None)


class LSTM(DropIn, nn.LSTM):
    """nn.LSTM's arguments, parameters and results, from fused kernels.

    The keyword-only extras, which every module here takes, are all off by default:

    zoneout: the chance that a unit keeps its old h at a step. In eval, the share of it that every unit keeps.
    dropconnect: dropout on the recurrent weights, with one mask for a whole call.
    engine: "auto", "torch" for the reference loop, or "triton" for our kernels or an error.
    return_state_sequence: each state is returned for every step, as [L*D, T, B, width], or with batch_first as
        [L*D, B, T, width].
    forget_bias: for LSTMs, the initial sum of the forget gate's two biases.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        zoneout: float = 0.0,
        dropconnect: float = 0.0,
        forget_bias: float | None = None,
        engine: str = "auto",
        return_state_sequence: bool = False,
    ) -> None:
        self.forget_bias = _checked_forget_bias(forget_bias, bias)
        self._set_extras(num_layers, zoneout, dropconnect, engine, return_state_sequence)
        stack = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *stack, proj_size, device, dtype)


class GRU(DropIn, nn.GRU):
    """nn.GRU's arguments, parameters and results, with the extras that `LSTM` describes."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        zoneout: float = 0.0,
        dropconnect: float = 0.0,
        engine: str = "auto",
        return_state_sequence: bool = False,
        **unknown: Any,  # torch refuses these in its own words
    ) -> None:
        self._set_extras(num_layers, zoneout, dropconnect, engine, return_state_sequence)
        stack = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *stack, device=device, dtype=dtype, **unknown)


class RNN(DropIn, nn.RNN):
    """nn.RNN's arguments, parameters and results, with the extras that `LSTM` describes."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        zoneout: float = 0.0,
        dropconnect: float = 0.0,
        engine: str = "auto",
        return_state_sequence: bool = False,
        **unknown: Any,  # torch refuses these in its own words
    ) -> None:
        self._set_extras(num_layers, zoneout, dropconnect, engine, return_state_sequence)
        stack = num_layers, nonlinearity, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *stack, device=device, dtype=dtype, **unknown)


class _OwnCell(Recurrent):
    """A cell that torch lacks. nn.RNNBase checks the arguments; the parameters are made here."""

    _has_builtin = False
    _torch_mode: str  # the cell of torch's that has the same gates and states

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
        zoneout: float = 0.0,
        dropconnect: float = 0.0,
        engine: str = "auto",
        return_state_sequence: bool = False,
    ) -> None:
        self._set_extras(num_layers, zoneout, dropconnect, engine, return_state_sequence)
        stack = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(self._torch_mode, input_size, hidden_size, *stack, 0, "meta", dtype)
        setup = setup_of(self)
        for name, shape in zip(setup.names, setup.shapes, strict=True):
            setattr(self, name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        _compat.modules.register_weights(self, [[kind + suffix for kind in setup.kinds] for suffix in setup.suffixes])
        self.reset_parameters()


class _LayerNormCell(_OwnCell):
    _gains: tuple[str, ...] = ("gain_ih", "gain_hh")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
        eps: float = 1e-5,
        zoneout: float = 0.0,
        dropconnect: float = 0.0,
        engine: str = "auto",
        return_state_sequence: bool = False,
    ) -> None:
        if isinstance(eps, bool) or not isinstance(eps, int | float) or not 0 <= eps < math.inf:
            raise ValueError(f"eps must be a finite number that is not negative, got {eps!r}")
        self.eps = float(eps)
        stack = num_layers, bias, batch_first, dropout, bidirectional
        extras: dict[str, Any] = {"zoneout": zoneout, "dropconnect": dropconnect, "engine": engine}
        extras["return_state_sequence"] = return_state_sequence
        super().__init__(input_size, hidden_size, *stack, device=device, dtype=dtype, **extras)


class LayerNormLSTM(_LayerNormCell):
    """An LSTM whose two matmuls are each normalised across all gates. It takes `LSTM`'s arguments, but no proj_size.

    cell_norm: "carried" normalises c and carries that on (fastrnns); "output" normalises it only on its way to h
        (Haste, and the layer normalisation paper); None leaves it alone (DI-engine).
    eps: added to the variance.
    """

    _torch_mode = "LSTM"
    cell_norm: str | None = "carried"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
        cell_norm: str | None = "carried",
        eps: float = 1e-5,
        zoneout: float = 0.0,
        dropconnect: float = 0.0,
        forget_bias: float | None = None,
        engine: str = "auto",
        return_state_sequence: bool = False,
    ) -> None:
        if cell_norm not in CELL_NORMS:
            raise ValueError(f"cell_norm must be one of {', '.join(map(repr, CELL_NORMS))}, got {cell_norm!r}")
        self.cell_norm, self.forget_bias = cell_norm, _checked_forget_bias(forget_bias, bias)
        stack = num_layers, bias, batch_first, dropout, bidirectional
        extras: dict[str, Any] = {"eps": eps, "zoneout": zoneout, "dropconnect": dropconnect, "engine": engine}
        extras["return_state_sequence"] = return_state_sequence
        super().__init__(input_size, hidden_size, *stack, device=device, dtype=dtype, **extras)


class LayerNormGRU(_LayerNormCell):
    """A GRU whose two matmuls are each normalised across all gates. It takes `GRU`'s arguments, and `eps`."""

    _torch_mode = "GRU"


class IndRNN(_OwnCell):
    """h' = tanh(x W + b + w * h), where `weight_hh` is the vector w. It takes `GRU`'s arguments."""

    _torch_mode = "RNN_TANH"

    def _cell(self) -> str:
        return "indrnn"


class LayerNormIndRNN(_LayerNormCell):
    """An IndRNN whose input matmul is normalised. It takes `GRU`'s arguments, and `eps`."""

    _torch_mode = "RNN_TANH"
    _gains = ("gain_ih",)

    def _cell(self) -> str:
        return "indrnn"


def _checked_forget_bias(forget_bias: float | None, bias: bool) -> float | None:
    if forget_bias is None:
        return None
    if isinstance(forget_bias, bool) or not isinstance(forget_bias, int | float) or not math.isfinite(forget_bias):
        raise ValueError(f"forget_bias must be a finite number or None, got {forget_bias!r}")
    if not bias:
        raise ValueError("forget_bias needs bias=True")
    return float(forget_bias)
