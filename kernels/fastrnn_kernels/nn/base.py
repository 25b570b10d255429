"""The settings and parameters that all the modules have."""

import math
from numbers import Real
from typing import Any

import torch
from torch import nn

from .. import _compat
from ..arguments import Weights
from ..cells import CELLS
from .route import check_engine

_PLACES = {kind: place for place, kind in enumerate(Weights._fields)}


class RecurrentBase(nn.RNNBase):
    # These defaults also serve modules that `convert` made from torch's.
    zoneout = 0.0
    dropconnect = 0.0
    forget_bias: float | None = None
    engine = "auto"
    return_state_sequence = False
    eps = 1e-5
    cell_norm: str | None = None

    _gains: tuple[str, ...] = ()  # of the norms of the two products
    _has_builtin = True  # torch has an operator for this cell, so the parameters are kept in cuDNN's layout

    def reset_parameters(self) -> None:
        """Draws torch's random values in torch's order, and sets the parameters that torch lacks."""
        H = self.hidden_size
        with torch.no_grad():
            for name, parameter in self.named_parameters():
                if name.startswith("gain_"):
                    parameter.fill_(1)
                elif name.startswith("bias_c"):
                    parameter.zero_()
                elif name.startswith("weight_hh") and parameter.dim() == 1:
                    parameter.uniform_(-0.5, 0.5)
                else:
                    nn.init.uniform_(parameter, -1 / math.sqrt(H), 1 / math.sqrt(H))
                if self.forget_bias is not None and name.startswith(("bias_ih", "bias_hh")):
                    parameter[H : 2 * H] = self.forget_bias if name.startswith("bias_ih") else 0

    def flatten_parameters(self) -> None:
        """Only the fallback to cuDNN gains from this. The kernels take the parameters wherever they lie."""
        if self._has_builtin and not torch.compiler.is_compiling():
            super().flatten_parameters()

    def extra_repr(self) -> str:
        names = "zoneout", "dropconnect", "forget_bias", "engine", "return_state_sequence", "eps", "cell_norm"
        changed = [name for name in names if getattr(self, name) != getattr(type(self), name)]
        return ", ".join([super().extra_repr(), *(f"{name}={getattr(self, name)!r}" for name in changed)])

    def _set_extras(
        self, num_layers: int, zoneout: float, dropconnect: float, engine: str, return_state_sequence: bool
    ) -> None:
        if isinstance(num_layers, bool):  # Haste's third argument is batch_first, and True would pass for 1
            raise TypeError(f"num_layers must be an integer, got {num_layers}. Pass batch_first by name.")
        for name, rate in ("zoneout", zoneout), ("dropconnect", dropconnect):
            if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= rate <= 1:
                raise ValueError(f"{name} must be a number from 0 to 1, got {rate!r}")
        check_engine(engine)
        self.zoneout, self.dropconnect, self.engine = float(zoneout), float(dropconnect), engine
        self.return_state_sequence = bool(return_state_sequence)

    def _cell(self) -> str:
        return self.mode.lower().removeprefix("rnn_")

    def _layer_config(self) -> tuple[Any, ...]:
        """The fields of a `LayerConfig`. A plain tuple is several times quicker to make."""
        directions, zoneout = 2 if self.bidirectional else 1, 0.0 if self.training else float(self.zoneout)
        flags = self.training and self.zoneout > 0, self.return_state_sequence
        return self._cell(), directions, self.cell_norm == "carried", float(self.eps), zoneout, *flags

    def _suffixes(self) -> list[str]:
        """The parameter names' endings, in the order of the states: layer * directions + direction."""
        directions = ("", "_reverse") if self.bidirectional else ("",)
        return [f"_l{layer}{direction}" for layer in range(self.num_layers) for direction in directions]

    def _parameter_kinds(self) -> list[str]:
        return ["weight_ih", "weight_hh"] + ["bias_ih", "bias_hh"] * self.bias + ["weight_hr"] * (self.proj_size > 0)

    def _shapes(self, index: int) -> tuple[tuple[int, ...], ...]:
        """The shape of each of the `Weights` that the layer and direction with this index may have."""
        cell, H, directions = CELLS[self._cell()], self.hidden_size, 2 if self.bidirectional else 1
        rows, width = cell.gates * H, self.proj_size or H
        weight_ih = rows, self.input_size if index < directions else directions * width
        weight_hh = (H,) if cell.diagonal else (rows, width)
        return weight_ih, weight_hh, (rows,), (rows,), (rows,), (rows,), (H,), (H,), (self.proj_size, H)

    def _check_weights(self, layers: list[Weights]) -> None:
        """The kernels and cuBLAS take bare pointers, so nothing further down would notice a stray parameter."""
        dtype, device, shapes = layers[0].weight_ih.dtype, layers[0].weight_ih.device, self._shapes(0)
        for index, layer in enumerate(layers):
            if index == (2 if self.bidirectional else 1):  # all layers above the first are alike
                shapes = self._shapes(index)
            for n, weight in enumerate(layer):
                if weight is None or (weight.dtype is dtype and weight.device == device and weight.shape == shapes[n]):
                    continue
                raise RuntimeError(
                    f"{Weights._fields[n]}{self._suffixes()[index]} is {weight.dtype} {list(weight.shape)} on "
                    f"{weight.device}, but should be {dtype} {list(shapes[n])} on {device}"
                )

    def _weights_of(self, suffixes: list[str]) -> list[Weights]:
        """Looked up at every call, so that no way of replacing a parameter leaves a stale one."""
        table, kinds, layers = _compat.modules.own_parameters(self), self._parameter_kinds(), []
        for suffix in suffixes:
            found: list[Any] = [None] * len(_PLACES)
            for kind in kinds:
                if (weight := table.get(kind + suffix)) is None:
                    weight = getattr(self, kind + suffix)
                    if weight is None and kind.startswith("bias"):  # directions that share a launch must look alike
                        weight = found[0].new_zeros(self._shapes(0)[_PLACES[kind]])
                found[_PLACES[kind]] = weight
            layers.append(Weights(*found))
        return layers
