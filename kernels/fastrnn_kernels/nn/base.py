"""The settings and parameters that all the modules have."""

import math
from numbers import Real

import torch
from torch import nn

from .route import check_engine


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
